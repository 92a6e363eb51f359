"""DuckDB connections with the AI functions in them."""

import ctypes
import os
import sys
from pathlib import Path

import duckdb

from spanwise import _core
from spanwise._core import Error
from spanwise._settings import parse_settings


def connect(
    database: str | os.PathLike[str] = ":memory:", **settings: object
) -> duckdb.DuckDBPyConnection:
    """Opens a database, as duckdb.connect does, and loads the extension with these settings."""
    parsed = parse_settings(settings)
    con = duckdb.connect(os.fspath(database), config={"allow_unsigned_extensions": True})
    # Cursors see global settings. But a database that was open already has other users.
    scope = "SESSION" if _is_loaded(con) else "GLOBAL"
    load(con)
    # DuckDB's own bar would draw over ours.
    con.execute("SET enable_progress_bar = false")
    for name in settings:
        con.execute(f"SET {scope} spanwise_{name.strip()} = ?", [parsed.get(name)])
    return con


def load(con: duckdb.DuckDBPyConnection) -> None:
    """Adds the AI functions to a connection that was opened with allow_unsigned_extensions."""
    if con.execute("SELECT current_setting('allow_unsigned_extensions')").fetchall() != [(True,)]:
        raise Error(
            "This connection refuses unsigned extensions. Open it with spanwise.connect(), or with "
            "duckdb.connect(config={'allow_unsigned_extensions': True})."
        )
    # The extension links to DuckDB's symbols, and to its host in _core.
    for module in (sys.modules["_duckdb"], _core):
        ctypes.CDLL(module.__file__, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    path = str(Path(_core.__file__).with_name("spanwise.duckdb_extension"))
    con.execute("LOAD '{}'".format(path.replace("'", "''")))


def read_stats(con: duckdb.DuckDBPyConnection, *, total: bool = False) -> dict[str, float]:
    """The row of spanwise_stats(), by name."""
    figures = con.sql(f"FROM spanwise_stats(total => {total})")
    return dict(zip(figures.columns, figures.fetchall()[0], strict=True))


def _is_loaded(con: duckdb.DuckDBPyConnection) -> bool:
    return bool(con.execute("FROM duckdb_settings() WHERE name = 'spanwise_model'").fetchall())
