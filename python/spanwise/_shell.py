"""The interactive SQL shell."""

import contextlib
import json
import readline
import sys
from collections.abc import Callable
from pathlib import Path

import duckdb

_HISTORY_LINES = 1000


def is_complete(text: str) -> bool:
    """Whether it ends in a semicolon that is outside any string or comment."""
    marked = text + "\n0"
    tokens = [at for at, kind in duckdb.tokenize(marked) if kind.name != "comment"]
    data = marked.encode()
    return len(tokens) > 1 and data[tokens[-1] :] == b"0" and data[tokens[-2]] == ord(";")


def _remember(text: str, history: Path) -> None:
    # A shell is still of use where nothing can be written.
    with contextlib.suppress(OSError):
        history.parent.mkdir(0o700, parents=True, exist_ok=True)
        history.touch(0o600)
        with history.open("a") as file:
            print(json.dumps({"version": 1, "sql": text}), file=file)


def run(execute: Callable[[str], object], history: Path) -> None:
    """Gives `execute` each statement, until Ctrl-D or .quit."""
    readline.set_auto_history(False)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        for entry in history.read_bytes().splitlines()[-_HISTORY_LINES:]:
            readline.add_history(json.loads(entry)["sql"])
    print("End a statement with ; and leave with Ctrl-D.", file=sys.stderr)
    text = ""
    while True:
        try:
            line = input("      ..> " if text else "spanwise> ")
        except KeyboardInterrupt:
            print()
            text = ""
            continue
        except EOFError:
            print()
            return
        if not text and line.strip() in (".quit", ".exit"):
            return
        text = f"{text}\n{line}".lstrip()
        if is_complete(text):
            readline.add_history(text)
            _remember(text, history)
            execute(text)
            text = ""
