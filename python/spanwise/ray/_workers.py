"""The actors, each with one engine, and the loop that hands them partitions."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa
import ray

from spanwise._core import Error
from spanwise._settings import parse_settings
from spanwise.engine import Engine
from spanwise.prepared import Prepared, add_figures
from spanwise.ray._checks import PART
from spanwise.ray._tables import insert, nodes, plain_errors
from spanwise.ray._tree import quoted
from spanwise.sql import connect, read_stats

_RESTARTS = 3
_LISTED_FAILURES = 2000


@dataclass(frozen=True)
class Job:
    setup: str  # Makes PART and the other tables, empty.
    tables: dict[str, pa.Table]
    query: str
    span: str | None = None  # Its text and error replace the two columns before the last.


@dataclass
class Report:
    stats: dict[str, float] = field(default_factory=dict)
    errors: list[tuple[str, str]] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        add_figures(self.stats, other.stats)
        self.errors += other.errors[: _LISTED_FAILURES - len(self.errors)]


@contextmanager
def reporting(con: duckdb.DuckDBPyConnection) -> Iterator[Report]:
    """The last AI query may be an earlier one, where DuckDB finds that no row reaches a call."""
    report, before = Report(), read_stats(con, total=True)
    yield report
    stats = {name: value - before[name] for name, value in read_stats(con, total=True).items()}
    if stats["model_calls"]:
        stats["first_token_seconds"] = read_stats(con)["first_token_seconds"]
    if stats["failed_rows"] or stats["cut_answers"]:
        report.errors = con.execute("FROM spanwise_errors()").fetchall()
    report.stats = stats


class Worker:
    """Runs a job on one partition after another, with one engine."""

    def __init__(self, job: Job, settings: dict[str, object]) -> None:
        self._query = job.query
        self._con = con = connect(":memory:", **settings)
        # The model has threads of its own. With one, DuckDB's order of rows is the same everywhere.
        con.execute(f"SET threads = 1; {job.setup}")
        for name, rows in job.tables.items():
            insert(con, name, rows)
        # Stored answers stay until the whole query is done.
        con.execute("CALL spanwise_begin_job()").fetchall()
        self._prepared = Engine(**settings).prepare(job.span, prefill=False) if job.span else None

    def run(self, *slices: pa.Table | None) -> tuple[pa.Table, Report]:
        self._con.execute(f"CREATE OR REPLACE TABLE {PART} AS FROM {PART} LIMIT 0")
        for rows in filter(None, slices):
            insert(self._con, PART, rows)
        with reporting(self._con) as report:
            rows = self._con.sql(self._query).to_arrow_table()
        return self._answer(self._prepared, rows) if self._prepared else (rows, report)

    def finish(self) -> None:
        self._con.execute("CALL spanwise_end_job()").fetchall()

    def _answer(self, prepared: Prepared, rows: pa.Table) -> tuple[pa.Table, Report]:
        names = prepared.parameters
        listed = ", ".join([*map(quoted, names), "NULL"])
        values = self._con.execute(f"SELECT {listed} FROM {PART}").fetchall()
        results = prepared.run_many(dict(zip(names, row, strict=False)) for row in values)
        texts = [None if result.error else result.text for result in results]
        for place, cells in enumerate([texts, [r.error for r in results]], rows.num_columns - 3):
            rows = rows.set_column(place, rows.field(place).name, pa.array(cells, "large_string"))
        return rows, Report(results.stats)


def share_out(
    cluster: list[dict[str, float]], workers: int | None, settings: dict[str, object]
) -> tuple[int, int, int]:
    """The number of workers, and the cores and GPUs of each, given each node's resources."""
    parsed = parse_settings(settings)
    if parsed.get("device").startswith("cuda:"):
        raise Error("On Ray, set device to cuda with no number: Ray gives each worker its GPU.")
    gpus = int(parsed.get("device") == "cuda")

    def room(threads: int) -> list[int]:
        return [
            int(min(node.get("CPU", 0) // threads, node.get("GPU", 0) if gpus else float("inf")))
            for node in cluster
        ]

    is_auto = parsed.get("threads") == "auto"
    threads = 1 if is_auto else int(parsed.get("threads"))
    most = sum(room(threads))
    workers = workers or (sum(map(bool, room(1))) if is_auto and not gpus else most)
    if not 0 < workers <= most:
        raise Error(
            f"The Ray cluster has room for {most} workers with threads={threads}"
            f"{' and a GPU' * gpus}, and the query needs {workers or 1}."
        )
    while is_auto and sum(room(threads + 1)) >= workers:
        threads += 1
    return workers, threads, gpus


class SpanwiseWorker:
    """The actor. The job comes with each call, so that one which Ray has restarted has it too."""

    def __init__(self, settings: dict[str, object], threads: int) -> None:
        parsed, own = parse_settings(settings), {"threads": threads}
        # Left to itself, each engine on a node would take a quarter of all its memory for KV.
        if parsed.get("kv_memory") == "auto" and parsed.get("device") != "cuda":
            node = nodes()[ray.get_runtime_context().get_node_id()]
            own["kv_memory"] = int(node["memory"] * threads / node["CPU"] / 4)
        self._settings = settings | own
        self._worker: Worker | None = None

    def start(self, job: Job) -> None:
        self._open(job)

    def run(self, job: Job, *slices: pa.Table | None) -> tuple[pa.Table, Report]:
        with plain_errors():
            return self._open(job).run(*slices)

    def finish(self) -> None:
        if self._worker:
            self._worker.finish()

    def _open(self, job: Job) -> Worker:
        with plain_errors():
            self._worker = self._worker or Worker(job, self._settings)
        return self._worker


class Pool:
    """Its workers hold their cores from when it is made until it is closed."""

    def __init__(self, job: Job, settings: dict[str, object], share: tuple[int, int, int]) -> None:
        workers, threads, gpus = share
        actor: Any = ray.remote(SpanwiseWorker)
        # Tries fail for as long as a lost node has not been noticed, so only restarts are counted.
        actor = actor.options(
            num_cpus=threads, num_gpus=gpus, max_restarts=_RESTARTS, max_task_retries=-1
        )
        self._job = ray.put(job)
        self._actors = [actor.remote(settings, threads) for _ in range(workers)]
        self._used: list[Any] = []
        self._budget = parse_settings(settings).get("token_budget")

    def run(
        self,
        partitions: list[list[Any]],
        began: float,
        progress: Callable[[dict[str, float]], None] | None,
    ) -> tuple[list[Any], Report]:
        """References to each partition's rows. Only a worker that is up and idle gets one."""
        pending = {actor.start.remote(self._job): actor for actor in self._actors}
        waiting, results, total, done = partitions[::-1], [], Report(), 0
        loads: dict[Any, float] = {}
        while done < len(partitions):
            [ready], _ = ray.wait(list(pending))
            actor, report = pending.pop(ready), ray.get(ready)
            if waiting:
                rows, later = actor.run.options(num_returns=2).remote(self._job, *waiting.pop())
                results.append(rows)
                pending[later] = actor
            if report is None:
                continue
            done += 1
            total.add(report)
            loads[actor] = loads.get(actor, 0) + report.stats["load_seconds"]
            total.stats["load_seconds"] = load = max(loads.values())
            total.stats["seconds"] = time.perf_counter() - began - load
            check_budget(total, self._budget)
            if progress:
                progress(dict(total.stats))
        self._used = list(loads)
        return results, total

    def finish(self) -> None:
        """Lets the workers drop the answers that they have stored."""
        ended = [actor.finish.remote() for actor in self._used]
        ray.wait(ended, num_returns=len(ended), timeout=60)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def check_budget(report: Report, budget: str) -> None:
    tokens = report.stats["fresh_tokens"] + report.stats["generated_tokens"]
    if budget != "none" and tokens > int(budget):
        raise Error(
            f"The query has computed {tokens:,} tokens, and its token_budget is {int(budget):,}. "
            "Raise it to go on."
        )
