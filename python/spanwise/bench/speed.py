"""Speed. Rivals take turns, and each is given its best round."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import spanwise
from spanwise import _core
from spanwise.bench.setup import Setup
from spanwise.bench.tasks import TASKS

Row = dict[str, str]


def _race(
    setup: Setup, load: tuple[int, int, int], rounds: int, rival: Callable[[], float] | None
) -> Row:
    """`load` is streams, prompt tokens and generated tokens. The last prompt token makes one."""
    streams, prompt, generated = load
    tokens = streams * (prompt + generated - 1)
    engine = setup.engine()
    _core.run_load(engine, 1, 32, 1, 0)
    ours, theirs = [], []
    for seed in range(1, 1 + setup.scaled(rounds)):
        stats = _core.run_load(engine, *load, seed)
        ours.append(tokens / stats["seconds"])
        theirs.append(rival() if rival else 0)
    return {
        "Kernels": engine.describe()[0],
        "Tokens/s": f"{max(ours):,.0f}",
        "llama.cpp": f"{max(theirs):,.1f}" if rival else "not run",
        "Ratio": f"{max(ours) / max(theirs):.2f}" if rival else "",
        "Speed of light": f"{tokens / stats['speed_of_light_seconds']:,.0f}",
    }


def prefill(setup: Setup) -> Iterator[Row]:
    peer = setup.peer()
    for tokens, rounds in ((512, 3), (4096, 1)):
        race = _race(setup, (1, tokens, 1), rounds, partial(peer.prefill, tokens) if peer else None)
        yield {"Model": setup.label, "Tokens": f"{tokens:,}", **race}


def decode(setup: Setup) -> Iterator[Row]:
    peer = setup.peer()
    for streams, tokens in ((1, 64), (16, 32)):
        rival = partial(peer.decode, streams, tokens) if peer else None
        race = _race(setup, (streams, 1, tokens), 3, rival)
        yield {"Model": setup.label, "Streams": str(streams), **race}


def sql_filter(setup: Setup) -> Iterator[Row]:
    """A filter over a CSV file, beside a bare prefill of as many prompts of its mean length."""
    rows = setup.scaled(16)
    query = """SELECT id FROM (FROM read_csv($1) LIMIT $2) WHERE AI.IF(PROMPT($3, review))"""
    values = [str(setup.data_path("imdb/reviews.csv")), rows, TASKS[0].template]
    sql, bare = [], []
    for seed in range(2):
        with spanwise.connect(**setup.settings) as con:
            con.execute("SELECT AI.IF('Ready?')").fetchall()
            began = time.perf_counter()
            con.execute(query, values).fetchall()
            seconds = time.perf_counter() - began
            figures = "SELECT fresh_tokens, speed_of_light_seconds FROM spanwise_stats()"
            [(fresh, light)] = con.execute(figures).fetchall()
        sql.append(fresh / seconds)
        stats = _core.run_load(setup.engine(), rows, fresh // rows, 1, seed)
        bare.append(stats["fresh_tokens"] / stats["seconds"])
    yield {
        "Model": setup.label,
        "Rows": f"{rows:,} of {fresh // rows} tokens",
        "Tokens/s": f"{max(sql):,.0f}",
        "Bare prefill": f"{max(bare):,.0f}",
        "Ratio": f"{max(sql) / max(bare):.2f}",
        "Speed of light": f"{fresh / light:,.0f}",
    }


def limit(setup: Setup) -> Iterator[Row]:
    """Half of the rows pass."""
    query = """SELECT id FROM read_csv($1) WHERE AI.IF(PROMPT($2, review)) LIMIT 5"""
    with spanwise.connect(**setup.settings) as con:
        rows = con.execute(
            query, [str(setup.data_path("imdb/reviews.csv")), TASKS[0].template]
        ).fetchall()
        [(calls,)] = con.execute("SELECT model_calls FROM spanwise_stats()").fetchall()
    yield {"Model": setup.label, "Rows": f"{len(rows)} of 3,000", "Calls": str(calls)}
