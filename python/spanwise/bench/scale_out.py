"""Queries whose model runs on servers: the cost, the gain, a death, and where spans are cached."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from itertools import cycle

import duckdb

import spanwise
from spanwise._core import Error
from spanwise.bench import passages, servers
from spanwise.bench.servers import Row, Server, compared
from spanwise.bench.setup import Setup
from spanwise.bench.tasks import read_rows
from spanwise.query import Node, cross, g, items, map_, monad, plus, reduce, user

# The seconds, and the rows in order or the texts of the generations.
Outcome = tuple[float, list[object]]

_SERVERS, _TOPICS, _TOPIC_PASSAGES, _DRAWN = 4, 32, 8, 4


def _rows(setup: Setup, file: str, count: int, round_: int = 0) -> str:
    """Each round has rows of its own, so none finds its documents cached."""
    path = str(setup.data_path(file)).replace("'", "''")
    return f"(FROM read_csv('{path}') LIMIT {count} OFFSET {count * round_})"


def filters(setup: Setup, count: int, round_: int) -> str:
    return f"""SELECT id FROM {_rows(setup, "imdb/reviews.csv", count, round_)}
        WHERE AI.IF(PROMPT('Did the reviewer like the movie? {{0}}', review))
        AND AI.IF(PROMPT('Does {{0}} discuss the ending?', review))"""


def _join(setup: Setup, count: int, round_: int) -> str:
    return f"""SELECT d.id, t.id FROM {_rows(setup, "bc5cdr/documents.csv", count, round_)} d
        JOIN {_rows(setup, "bc5cdr/terms.csv", 40)} t
        ON AI.IF(PROMPT('Does {{0}} report {{1}}?', abstract, term))"""


def timed(con: duckdb.DuckDBPyConnection, sql: str) -> Outcome:
    began = time.perf_counter()
    rows = con.execute(sql).fetchall()
    return time.perf_counter() - began, [*sorted(rows)]


def _sql_on(sql: str, *some: Server) -> Outcome:
    with spanwise.connect(**servers.through(*some)) as con:
        return timed(con, sql)


def _map_reduce(setup: Setup, round_: int) -> Node:
    rows = read_rows(setup.data_path("imdb/reviews.csv"))[16 * round_ :][:16]
    asks = [f"{row['review']}\n\nSummarize this review." for row in rows]
    merge = g(cross(items(), user("Merge these summaries.")), max_tokens=32, temperature=0)
    return reduce(4, merge, map_(asks, max_tokens=32, temperature=0))


def _span_on(query: Node, *some: Server) -> Outcome:
    with spanwise.Engine(**servers.through(*some)) as engine:
        began = time.perf_counter()
        result = engine.run(query)
        return time.perf_counter() - began, [made.text for made in result.generations]


def _race(measure: str, rounds: list[tuple[Outcome, Outcome]], noun: str) -> Row:
    if any(first[1] != second[1] for first, second in rounds):
        raise Error(f"{measure}: the {noun} differ.")
    notes = f"the same {sum(len(first[1]) for first, _ in rounds):,} {noun}"
    return compared(measure, [a[0] for a, _ in rounds], [b[0] for _, b in rounds], notes)


def _killed(setup: Setup, name: str, work: Callable[..., Outcome], undisturbed: Outcome) -> Row:
    """Kills the busier of two servers, once a quarter of the undisturbed time has passed."""
    seconds, expected = undisturbed
    with servers.started(setup, 2, threads=1) as pair, ThreadPoolExecutor(1) as pool:
        job, calls = pool.submit(work, *pair), 0
        wait([job], seconds / 4)
        while not calls and not job.done():
            victim = max(pair, key=Server.calls)
            calls = victim.calls()
        if calls:
            victim.kill()
        if job.result()[1] != expected:
            raise Error(f"{name} gave other results after a server was killed.")
    when = f"killed with {calls} calls in hand" if calls else "it ended before the kill"
    notes = f"the same {len(expected):,} results; {when}"
    return compared(f"{name}, with one of two servers killed", [], [], notes)


def _sql(setup: Setup) -> Iterator[Row]:
    for name, query, count in (("Two filters", filters, 16), ("A join", _join, 6)):
        with (
            servers.started(setup, 1) as [server],
            servers.connect(servers.through(server)) as remote,
            servers.connect(setup.settings) as local,
        ):
            queries = [query(setup, count, round_) for round_ in range(setup.scaled(3))]
            rounds = [(timed(remote, sql), timed(local, sql)) for sql in queries]
        yield _race(f"{name}, seconds through `endpoint`, against in-process", rounds, "rows")
        yield _killed(setup, name, partial(_sql_on, queries[0]), rounds[0][1])


def _spread(setup: Setup) -> Iterator[Row]:
    queries = [_map_reduce(setup, round_) for round_ in range(setup.scaled(3))]
    with servers.started(setup, 3, threads=1) as (single, *pair):
        for server in (single, *pair):
            _span_on(g(user("Ready?"), max_tokens=1), server)
        rounds = [(_span_on(query, single), _span_on(query, *pair)) for query in queries]
    yield _race("Map/reduce, seconds on one server, against two", rounds, "generations")
    yield _killed(setup, "Map/reduce", partial(_span_on, queries[0]), rounds[0][1])


def _routers(name: str, some: list[Server]) -> list[spanwise.Client | spanwise.Engine]:
    """They take the queries in turn."""
    if name == "round robin":
        return [spanwise.Client(server.url) for server in some]
    if name == "`Client`":
        return [spanwise.Client([server.url for server in some])]
    return [spanwise.Engine(**servers.through(*some))]


def _hit_rates(setup: Setup, workload: str, topic_size: int) -> Iterator[Row]:
    """The share of the passages' tokens that were cached, after the first third of the queries.

    These are counts, so the device is null. In `fast` mode a cached span costs no fresh token.
    """
    setup = replace(setup, settings=setup.settings | {"device": "null"})
    folder, chance = setup.data_path("nq_open"), random.Random(1)
    corpus = list(passages.read_passages(folder).values())[: _TOPICS * _TOPIC_PASSAGES]
    topics = [corpus[i : i + topic_size] for i in range(0, len(corpus), topic_size)]
    questions = [
        passages.Question(row["question"], (), chance.sample(chance.choice(topics), _DRAWN))
        for row in read_rows(folder / "questions.jsonl")[: setup.scaled(900)]
    ]
    queries, first = [q.over(q.spans, max_tokens=1) for q in questions], len(questions) // 3

    def fresh(router: spanwise.Client | spanwise.Engine, query: Node) -> float:
        return router.run(query, plus_attention="fast").stats["fresh_tokens"]

    with spanwise.Engine(**setup.settings | {"kv_memory": None}) as engine:
        sizes = {text: fresh(engine, monad(plus(user(text)))) for text in corpus}
        all_cached = sum([fresh(engine, query) for query in queries][first:])
    asked = sum(sizes[text] for question in questions[first:] for text in question.documents)
    room, rates = int(sum(sizes.values())) // _SERVERS, {}
    for name in ("round robin", "`Client`", "`endpoint`"):
        memory = servers.kv_memory(setup, room)
        with servers.started(setup, _SERVERS, kv_memory=memory) as some:
            computed = sum(list(map(fresh, cycle(_routers(name, some)), queries))[first:])
            loads = [server.metric("spanwise_prompt_tokens_total") for server in some]
        rates[name] = 1 - (computed - all_cached) / asked
        if name != "round robin":
            measure = f"Span hit rate of {name}, {workload}, against round robin"
            notes = f"{room:,} tokens a cache; the busiest has {max(loads) / sum(loads):.0%}"
            yield compared(measure, [rates[name]], [rates["round robin"]], notes)


def run(setup: Setup) -> Iterator[Row]:
    yield from _sql(setup)
    yield from _spread(setup)
    yield from _hit_rates(setup, f"{_TOPICS} topics", _TOPIC_PASSAGES)
    yield from _hit_rates(setup, "no topics", _TOPICS * _TOPIC_PASSAGES)
