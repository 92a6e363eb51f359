"""A query from its tables to its result: split, shuffle, run and finish."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa
import ray

from spanwise._core import Error
from spanwise._settings import check_text, parse_settings
from spanwise.engine import Engine
from spanwise.query import Query, as_text
from spanwise.ray import _split, _tables, _workers
from spanwise.ray._checks import PART, ROW
from spanwise.ray._shuffle import shuffle
from spanwise.ray._split import GATHERED, Split, slot
from spanwise.ray._tables import plain_errors
from spanwise.ray._tree import quoted
from spanwise.ray._workers import Job, Report
from spanwise.sql import connect

if TYPE_CHECKING:
    from ray.data import Dataset

Progress = Callable[[dict[str, float]], None] | None


@dataclass(frozen=True)
class Plan:
    con: duckdb.DuckDBPyConnection  # The driver's.
    settings: dict[str, object]
    split: Split
    pieces: list[_tables.Piece]
    job: Job


class Result:
    """The rows of a query that needs no finish stay in the cluster until `rows` is read."""

    def __init__(self, plan: Plan, parts: list[Any], report: Report) -> None:
        self._con, self._split, self._parts = plan.con, plan.split, parts
        self.stats, self.errors = report.stats, report.errors

    @cached_property
    def rows(self) -> duckdb.DuckDBPyRelation:
        """All of them, in this process."""
        with plain_errors():
            return finish(self._con, self._split, (ray.get(part) for part in self._parts))

    def to_dataset(self) -> "Dataset":
        """If the query needs no finish, its rows do not pass through here, and have no order."""
        from ray.data import from_arrow, from_arrow_refs

        names = self._split.names
        if len(set(names)) < len(names):
            raise Error(f"A Dataset needs a name for each column, unlike {names}. Use AS.")
        if not self._split.is_row_wise:
            return from_arrow(self.rows.to_arrow_table())
        setup, task = _setup(self._con, [GATHERED]), ray.remote(_export)
        parts: list[Any] = [task.remote(part, setup, self._split.finish) for part in self._parts]
        return from_arrow_refs(parts)


def sql(
    query: str,
    tables: Mapping[str, object],
    *,
    partition: str | None = None,
    document: str | None = None,
    workers: int | None = None,
    partitions: int | None = None,
    progress: Progress = None,
    **settings: object,
) -> Result:
    """Runs one SELECT. The table `partition` is shared out, and each worker gets all the others.

    Rows with like values of the column `document` stay together. `progress` gets the figures so
    far after each partition. Raises Refused, before any call, if the answer could be wrong.
    """
    began = _begin(workers, partitions)
    with plain_errors():
        plan = plan_sql(query, tables, partition, settings)
        return _run(plan, document, (workers, partitions), began, progress)


def explain(
    query: str, tables: Mapping[str, object], *, partition: str | None = None, **settings: object
) -> str:
    """What each partition runs, and what finishes their rows. It makes no call."""
    _begin(None, None)
    with plain_errors():
        split = plan_sql(query, tables, partition, settings).split
    rest = "nothing" if split.is_row_wise else split.finish
    return f"On each partition: {split.worker}\nOn the driver: {rest}"


def run_many(
    query: Query,
    rows: object,
    *,
    output: str = "answer",
    document: str | None = None,
    workers: int | None = None,
    partitions: int | None = None,
    progress: Progress = None,
    **settings: object,
) -> Result:
    """Runs a span query for each row, with the columns as its parameters.

    The result has those columns, then the text as `output`, and `output`_error for why it has none.
    """
    began, span = _begin(workers, partitions), as_text(query)
    with plain_errors():
        con, settings = _connect(settings)
        # This process may have no GPU, and only reads the query.
        with Engine(**settings | {"device": "cpu", "precision": "auto"}) as engine:
            parameters = engine.prepare(span, prefill=False).parameters
        pieces = _tables.open_pieces(con, "rows", rows)
        columns = con.table(PART).columns[:-1]
        known = {name.lower() for name in columns}
        if missing := [name for name in parameters if name.lower() not in known]:
            raise Error(f"The rows have no column for the parameter {missing[0]}, only {columns}.")
        added = [check_text(output, "output"), f"{output}_error"]
        if not output or known & {name.lower() for name in added}:
            raise Error(f"The rows cannot take columns called {added}. Give another `output`.")
        names, values = columns + added, [*map(quoted, columns), "NULL::VARCHAR", "NULL::VARCHAR"]
        sent = ", ".join(f"{value} AS {slot(i)}" for i, value in enumerate(values))
        named = ", ".join(f"{slot(i)} AS {quoted(name)}" for i, name in enumerate(names))
        worker, rest = f"SELECT {sent}, {ROW} FROM {PART}", f"SELECT {named} FROM {GATHERED}"
        _split.create_gathered(con, worker)
        split = Split(worker, rest, names, True, columns, {name.lower() for name in parameters})
        plan = Plan(con, settings, split, pieces, Job(_setup(con, [PART]), {}, worker, span))
        return _run(plan, document, (workers, partitions), began, progress)


def plan_sql(
    query: str, tables: Mapping[str, object], partition: str | None, settings: dict[str, object]
) -> Plan:
    check_text(query, "The query")
    if not isinstance(tables, Mapping) or not tables:
        raise Error("`tables` must be a dict from each name in the query to its table.")
    for name in tables:
        if not check_text(name, "A table's name"):
            raise Error("A table's name must not be empty.")
    if partition is None:
        likely = [name for name in tables if _tables.is_spread(tables[name])] or list(tables)
        partition = likely[0] if len(likely) == 1 else None
    if partition is None or partition not in tables:
        raise Error(f"Set `partition` to the table that has the documents: one of {list(tables)}.")
    con, settings = _connect(settings)
    others = [name for name in tables if name != partition]
    for name in others:
        _tables.load(con, name, tables[name])
    pieces = _tables.open_pieces(con, partition, tables[partition])
    split = _split.split(con, query, partition)
    copies = {name: con.sql(f"FROM {quoted(name)}").to_arrow_table() for name in others}
    job = Job(_setup(con, [PART, *others]), copies, split.worker)
    return Plan(con, settings, split, pieces, job)


def finish(
    con: duckdb.DuckDBPyConnection, split: Split, parts: Iterable[pa.Table]
) -> duckdb.DuckDBPyRelation:
    """The result is a table, so that reading it twice asks nothing twice."""
    con.execute(f"CREATE OR REPLACE TABLE {GATHERED} AS FROM {GATHERED} LIMIT 0")
    for part in parts:
        _tables.insert(con, GATHERED, part)
    con.execute(f"CREATE OR REPLACE TABLE {GATHERED} AS FROM {GATHERED} ORDER BY {ROW}, rowid")
    slots = [slot(i) for i in range(len(split.names))]
    con.execute(f"CREATE TABLE __spanwise_result({', '.join(slots)}) AS {split.finish}")
    con.execute(f"CREATE OR REPLACE TABLE {GATHERED} AS FROM {GATHERED} LIMIT 0")
    con.execute(_tables.PLAIN_ARROW)
    named = ", ".join(f"{a} AS {quoted(b)}" for a, b in zip(slots, split.names, strict=True))
    return con.sql(f"SELECT {named} FROM __spanwise_result")


def _begin(workers: int | None, partitions: int | None) -> float:
    for name, count in (("workers", workers), ("partitions", partitions)):
        if count is not None and (type(count) is not int or count < 1):
            raise Error(f"`{name}` must be a whole number from 1 up, not {count!r}.")
    if not ray.is_initialized():
        raise Error("Call ray.init() first, to join a cluster or to start one.")
    return time.perf_counter()


def _connect(given: dict[str, object]) -> tuple[duckdb.DuckDBPyConnection, dict[str, object]]:
    """Also gives the settings as workers need them, who may be in another folder."""
    parsed, settings = parse_settings(given), dict(given)
    for name in ("model", "embedding_model", "cache_dir"):
        if os.path.isdir(parsed.get(name)):
            settings[name] = os.path.abspath(parsed.get(name))
    # Ray must know of a GPU to share it out, and the driver must answer as the workers do.
    if parsed.get("device") == "auto":
        settings["device"] = "cpu"
    con = connect(":memory:", **settings)
    con.execute(f"SET python_enable_replacements = false; {_tables.EXACT_ARROW}")
    return con, settings


def _setup(con: duckdb.DuckDBPyConnection, tables: list[str]) -> str:
    """Statements that make these tables, empty, and make another database read times as we do."""
    zones = con.execute(
        "SELECT format('SET {} = ''{}'';', name, value) FROM duckdb_settings() "
        "WHERE name IN ('TimeZone', 'Calendar')"
    ).fetchall()
    made = [_tables.definition(con, table) for table in tables]
    return " ".join([f"{_tables.EXACT_ARROW};", *(zone for (zone,) in zones), *made])


def _export(part: pa.Table, setup: str, query: str) -> pa.Table:
    with duckdb.connect(config={"threads": 1}) as con:
        con.execute(f"{setup} {_tables.PLAIN_ARROW}")
        _tables.insert(con, GATHERED, part)
        return con.sql(query).to_arrow_table()


def _documents(plan: Plan, given: str | None) -> list[str]:
    """The columns that may hold the document."""
    table = plan.con.table(PART)
    types = dict(zip(table.columns[:-1], map(str, table.types), strict=False))
    if given is not None:
        found = [name for name in types if name.lower() == check_text(given, "document").lower()]
        if not found:
            raise Error(f"`document` must be one of the columns {list(types)}, not {given!r}.")
        return found
    texts = [name for name in plan.split.columns if types[name] == "VARCHAR"]
    return [name for name in plan.split.columns if name.lower() in plan.split.asked] or texts


def _run(
    plan: Plan,
    document: str | None,
    counts: tuple[int | None, int | None],
    began: float,
    progress: Progress,
) -> Result:
    share = _workers.share_out([*_tables.nodes().values()], counts[0], plan.settings)
    documents, setup = _documents(plan, document), _setup(plan.con, [PART])
    with closing(_workers.Pool(plan.job, plan.settings, share)) as pool:
        partitions = shuffle(plan.pieces, setup, plan.split.columns, documents, share[0], counts[1])
        # With no rows, one empty partition still gives the figures their names.
        parts, report = pool.run(partitions or [[]], began, progress)
        result = Result(plan, parts, report)
        if not plan.split.is_row_wise:
            with _workers.reporting(plan.con) as last:
                _ = result.rows
            report.add(last)
            _workers.check_budget(report, parse_settings(plan.settings).get("token_budget"))
        pool.finish()
    report.stats["seconds"] = time.perf_counter() - began - report.stats["load_seconds"]
    return result
