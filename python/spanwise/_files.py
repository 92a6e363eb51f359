"""Writes the files that a command is asked for."""

import fcntl
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from spanwise._core import Error


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """The system does not say which file it failed to write."""
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot write {file}: {error.strerror}.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `file` unless there is an exception."""
    target = file.resolve()
    prefix, suffix = f".{target.name[:50]}.", ".spanwise"
    # Those of processes that were killed.
    for stale in target.parent.glob(f"{glob.escape(prefix)}*{suffix}"):
        with suppress(OSError), _locked(stale):
            shutil.rmtree(stale)
    with (
        naming(file),
        tempfile.TemporaryDirectory(suffix, prefix, target.parent) as scratch,
        _locked(Path(scratch)),
    ):
        held = Path(scratch, "result")
        try:
            yield held
        except duckdb.Error as error:
            if cause := re.search(rf'{re.escape(str(held))}\\?": ([^"]+)', str(error)):
                raise Error(f"Cannot write {file}: {cause[1].rstrip('.')}.") from None
            raise
        if target.exists():
            shutil.copymode(target, held)
        held.replace(target)
