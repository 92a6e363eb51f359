"""Seeded random queries give the same rows under any rewrites as plain DuckDB does.

Plain DuckDB looks each score up in a table that was filled one call at a time.
"""

import statistics
from itertools import product

import duckdb
import pytest

import spanwise
from doors import TINY, one
from random_queries import PAIR, SEEDS, SINGLE, TEXTS, Queries, spell, with_calls

REWRITES = """share_prefixes merge_calls lift_calls fuse_stages sort_rows order_predicates
    short_circuit joins_first order_joins stream_anchors first_match limit_windows""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def scores():
    calls = [(t, v) for t in SINGLE for v in product(TEXTS)]
    calls += [(t, v) for t in PAIR for v in product(TEXTS, TEXTS)]
    with spanwise.connect(model=TINY, store_answers="none", disabled_rewrites="all") as con:
        return {
            "|".join([t, *v]): one(con, f"SELECT AI.SCORE(PROMPT(?{', ?' * len(v)}))", t, *v)
            for t, v in calls
        }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rewrites_never_change_the_rows(seed, scores):
    queries = Queries(seed)
    middle = statistics.median(scores.values())
    plain, ours = duckdb.connect(), spanwise.connect(model=TINY, kv_memory="200KB")
    plain.execute("SET VARIABLE scores = map(?, ?)", [list(scores), list(scores.values())])
    plain.execute("""CREATE MACRO score(t, a) AS getvariable('scores')[t || '|' || a],
        (t, a, b) AS getvariable('scores')[t || '|' || a || '|' || b]""")
    queries.fill(plain, ours)

    with_rows = 0
    for _ in range(40):
        query = queries.query()
        expected = plain.execute(spell(query, "score({}, {})", f"(score({{}}, {{}}) > {middle!r})"))
        expected = sorted(expected.fetchall(), key=repr)
        with_rows += bool(expected)
        sql = with_calls(query, middle)
        for disabled in ("none", "all", ",".join(queries.random.sample(REWRITES, 3))):
            ours.execute("SET spanwise_disabled_rewrites = ?", [disabled])
            try:
                found = sorted(ours.execute(sql).fetchall(), key=repr)
            except duckdb.Error as error:
                found = error
            assert found == expected, f"without {disabled}: {sql}"
    assert with_rows > 15
