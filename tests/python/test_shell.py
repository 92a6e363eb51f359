import os
import pty
import stat
import subprocess
from contextlib import contextmanager

import pytest

from doors import SPANWISE, TINY, output
from spanwise._shell import is_complete


@contextmanager
def shell():
    """Gives a function that types some keys and returns the screen up to the next prompt."""
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], its_end)
    with subprocess.Popen([*SPANWISE, "sql", "--model", TINY], **streams) as child:
        os.close(its_end)

        def press(keys):
            os.write(terminal, keys.encode())
            seen = ""
            while not seen.endswith(("spanwise> ", "..> ")):
                seen += os.read(terminal, 4096).decode()
            return seen

        try:
            press("")
            yield press
            os.write(terminal, b"\x04")
            assert child.wait(timeout=30) == 0
        finally:
            child.kill()
            os.close(terminal)


def test_the_shell_outlives_errors_and_remembers(cache_dir):
    with shell() as press:
        assert "Error: " in press("SELECT nothing;\n")
        assert "Error: " in press("BEGIN; SELECT 'x'::INT;\n")
        assert "Error: " not in press("ROLLBACK;\n")
        press("CREATE TABLE t AS SELECT 'a;' AS x;\n")
        assert press("SELECT 6 * 7 FROM t\n").endswith("..> ")
        answer = press("WHERE AI.IF(x, threshold => 0); -- all\n")
        assert "42" in answer and "1 model call" in answer
        assert "0 model calls" in press("SELECT 40\n") + press("+ 3;\n")
    with shell() as press:
        assert "43" in press("\x10\n")
    assert stat.S_IMODE((cache_dir / "history").stat().st_mode) == 0o600


def test_without_a_terminal_it_reads_a_script():
    assert output("sql", "--format", "csv", stdin=b"SELECT 1 AS n") == "n\n1\n"


@pytest.mark.parametrize("text", ["SELECT 1;", "SELECT 'é'; -- done", "SELECT 1; /* c */ ", ";"])
def test_a_complete_statement(text):
    assert is_complete(text)


@pytest.mark.parametrize("text", ["", "SELECT 1", "SELECT ';", "SELECT 1 -- ;", "SELECT 1; SELECT"])
def test_an_open_statement(text):
    assert not is_complete(text)
