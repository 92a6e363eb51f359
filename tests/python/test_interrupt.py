"""Ctrl-C ends work that would take hours, and leaves the connection or engine usable."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

from doors import SMOL, SPANWISE

LONG_SQL = "SELECT count(*) FROM range(10000000) WHERE AI.IF(range || repeat(' word', 200))"
LONG_SPAN = '(repeat 5000 (g (user "Write a long story.")))'
SQL_PROGRAM = """
    con = spanwise.connect(model={model!r})
    con.execute("SET threads = {threads}")
    try:
        con.{method}({query!r}).fetchall()
    except (duckdb.InterruptException, RuntimeError):
        con.execute("SELECT AI.SCORE('a')").fetchall()
        print(con.sql("SELECT model_calls FROM spanwise_stats()").fetchall()[0][0])
"""
ENGINE_PROGRAM = f"""
    engine = spanwise.Engine(model={SMOL!r})
    try:
        engine.run({LONG_SPAN!r}, progress=lambda s: s["fresh_tokens"] and os.write(2, b"tokens/s"))
    except KeyboardInterrupt:
        print(engine.run('(g (user "a") :max_tokens 1)').stats["model_calls"])
"""


def interrupt(command, stdin=b""):
    """Sends Ctrl-C once the progress line shows work. Returns the status, output and last line."""
    terminal, its_end = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": its_end}
    with subprocess.Popen(command, **pipes) as child, open(terminal, "rb", buffering=0) as screen:
        os.close(its_end)
        try:
            child.stdin.write(stdin)
            child.stdin.close()
            seen = b""
            while b"tokens/s" not in seen:
                seen += screen.read(4096)
            child.send_signal(signal.SIGINT)
            child.wait(timeout=30)
            with contextlib.suppress(OSError):  # How a terminal says that it has ended.
                while more := screen.read(4096):
                    seen += more
            return child.returncode, child.stdout.read(), seen.rpartition(b"\x1b[K")[2]
        finally:
            child.kill()


@pytest.mark.parametrize("args", [["sql", LONG_SQL], ["run", "-"]], ids=["sql", "run"])
def test_the_command_line(args):
    ended = interrupt([*SPANWISE, *args, "--model", SMOL], LONG_SPAN.encode())
    assert ended == (130, b"", b"Interrupted.\r\n")


@pytest.mark.parametrize(
    "program",
    [
        # With one thread the call runs on Python's own. With more it may run on any.
        SQL_PROGRAM.format(model=SMOL, threads=1, method="execute", query=LONG_SQL),
        SQL_PROGRAM.format(model=SMOL, threads=4, method="sql", query=LONG_SQL),
        ENGINE_PROGRAM,
    ],
    ids=["execute", "sql", "engine"],
)
def test_python(program):
    program = "import duckdb, os, spanwise" + textwrap.dedent(program)
    status, printed, last_line = interrupt([sys.executable, "-c", program])
    assert (status, printed) == (0, b"1\n"), last_line
