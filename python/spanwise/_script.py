"""Runs SQL statements for the command line."""

import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from spanwise import _files, _output
from spanwise._core import Error
from spanwise.sql import read_stats


def _begin_job(con: duckdb.DuckDBPyConnection) -> dict[str, float] | None:
    """Returns the totals so far. A transaction that has failed allows nothing until ROLLBACK."""
    try:
        con.execute("CALL spanwise_begin_job()")
    except duckdb.TransactionException:
        return None
    return read_stats(con, total=True)


def _blame_untidy_csv(sql: str, message: str) -> None:
    """DuckDB reports a CSV file whose header it did not find as a missing column."""
    if not re.search("Referenced column|does not have a column", message):
        return
    for name in re.findall(r"(?i)'([^']+\.[ct]sv)'(?!\s*,\s*\w+\s*:?=)", sql):
        if not Path(name).is_file():
            continue
        if Path(name).stat().st_size == 0:
            raise Error(f"{name} is empty.") from None
        try:
            with duckdb.connect() as con:
                columns = con.read_csv(name).columns
        except duckdb.InvalidInputException:
            continue
        if len(columns) == 1 or any(re.fullmatch(r"column\d+", column) for column in columns):
            raise Error(
                f"{message.splitlines()[0].removeprefix('Binder Error: ')} {name} was read with "
                f"the columns {columns}. If lines stand above its header, use read_csv('{name}', "
                "skip = N). If some lines have other fields than the rest, or only spaces, remove "
                "them."
            ) from None


@contextmanager
def _printing() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield (held := Path(scratch, "result"))
        if held.exists():
            with held.open("rb") as result:
                shutil.copyfileobj(result, sys.stdout.buffer)
            sys.stdout.flush()


def run(
    con: duckdb.DuckDBPyConnection, script: str, style: str | None, file: Path | None
) -> tuple[int, dict[str, float]]:
    """Writes the last result to `file`, or prints it. Returns its rows and the script's figures."""
    write = (
        _output.BY_EXTENSION[file.suffix.lower()] if file else _output.BY_FORMAT[style or "table"]
    )
    statements = con.extract_statements(script)
    if not statements:
        raise Error("There is no SQL statement to run.")
    # The result is held back until every statement has run, so that a failure leaves no part of it.
    with _files.replacing(file) if file else _printing() as held:
        rows = None
        before, start = _begin_job(con), time.monotonic()
        for statement in statements:
            try:
                if statement.type == duckdb.StatementType.SELECT:
                    # A relation over the SELECT would bind it again, and find a pipe drained.
                    rows = write(con.sql("CALL query(?)", params=[statement.query]), held)
                elif (result := con.sql(statement)).columns not in (["Count"], ["Success"]):
                    rows = write(result, held)
            except duckdb.BinderException as error:
                _blame_untidy_csv(statement.query, str(error))
                raise
        after = read_stats(con, total=True)
        stats = {name: total - (before or after)[name] for name, total in after.items()}
        stats["seconds"] = time.monotonic() - start - stats["load_seconds"]

        if file and rows is None:
            raise Error(f"The statements ran, but gave no result to write to {file}.")
    con.execute("CALL spanwise_end_job()")
    return rows or 0, stats
