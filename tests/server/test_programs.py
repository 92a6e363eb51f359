"""With the setting endpoint, rows go to the servers with their whole program."""

import copy
import random

import duckdb
import pytest
from test_endpoint import asks_in, bodies_in, connect, endpoint, fleet, tapped

import spanwise
from doors import TINY, one, stats
from random_queries import SEEDS, Queries, with_calls
from servers import call, refusal, wait_until_idle

RIPE, SWEET, OLD = (f"AI.SCORE(PROMPT('Is {{0}} {w}?', t))" for w in ("ripe", "sweet", "old"))
NAMES = "AI.SCORE(PROMPT('Does {0} name {1}?', t, name))"
LABEL = "AI.CLASSIFY(t, ['Note 1', 'Note 2', 'pears', 'plums', 'on'])"
# A score followed by ? is compared with its median.
PROGRAMS = [
    f"SELECT i, {OLD} FROM docs WHERE {RIPE}?",
    f"SELECT i, {OLD} FROM docs WHERE {RIPE}? AND NOT {SWEET}?",
    f"SELECT i, {OLD} FROM docs WHERE {RIPE}? OR i % 4 = 0 OR {SWEET}?",
    f"SELECT i, s, {OLD} FROM (SELECT *, {RIPE} AS s FROM docs) WHERE s BETWEEN 0.001 AND 1",
    f"SELECT CASE WHEN {RIPE}? THEN {OLD} WHEN i < 9 THEN {SWEET} END FROM docs",
    f"SELECT i, {OLD} FROM docs WHERE {LABEL} IN ('Note 1', 'on', 'pears')",
    f"SELECT i, {OLD} FROM docs WHERE upper({LABEL}) NOT LIKE 'NOTE%'",
    f"SELECT i, {OLD} FROM docs WHERE AI.IF(PROMPT('Is {{0}} ripe?', nullif(t, t))) IS NULL",
    f"SELECT AI.EXTRACT(t, ['Which?', 'What?'], on_error => 'null') FROM docs WHERE {RIPE}?",
    f"SELECT AI.MAP(t, 'Go.', max_tokens => 5, temperature => 1, seed => 3) FROM docs WHERE {OLD}?",
    f"SELECT i, j, {OLD} FROM docs JOIN fruits ON {NAMES}? WHERE {RIPE}?",
    f"SELECT i, j FROM docs JOIN fruits ON i % 3 = j % 3 AND i > j AND {NAMES}? WHERE {RIPE}?",
    f"SELECT i, j, {OLD} FROM docs LEFT JOIN fruits ON i = j AND {NAMES}?",
    f"SELECT i, {OLD} FROM docs SEMI JOIN fruits ON j > i AND {NAMES}?",
    f"SELECT i, {OLD} FROM docs ANTI JOIN fruits ON j > i AND {NAMES}?",
    f"""SELECT i, j, k FROM docs JOIN fruits ON j < 4 AND {NAMES}?
        JOIN range(3) r(k) ON AI.SCORE(PROMPT('Has {{0}} {{1}} pips?', t, k)) >= 0""",
]


@pytest.fixture(scope="module")
def servers():
    with fleet(2) as running:
        yield running


@pytest.fixture(scope="module")
def filled():
    con = connect(model=TINY)
    medians = {
        score: one(con, f"SELECT quantile_disc({score}, 0.5) FROM docs, fruits")
        for score in (RIPE, SWEET, OLD, NAMES)
    }

    def fill(query):
        for score, median in medians.items():
            query = query.replace(f"{score}?", f"({score} > {median!r}::DOUBLE)")
        return query

    return fill


def rows_and_calls(con, query):
    rows = sorted(con.sql(query).fetchall(), key=repr)
    return rows, stats(con)["model_calls"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_group_takes_one_request_to_each_server(servers, filled, program):
    query = filled(program)
    with tapped(servers[0]) as (a, to_a), tapped(servers[1]) as (b, to_b):
        found = rows_and_calls(connect(endpoint=f"{a},{b}"), query)
    assert found == rows_and_calls(connect(model=TINY), query)
    for asks in (asks_in(to_a), asks_in(to_b)):
        assert asks and not any(ask["calls"] for ask in asks)
        assert len({ask["visit"] for ask in asks}) == len(asks)


def test_what_needs_duckdb_between_two_calls_takes_another_trip(servers, filled):
    query = filled(f"""SELECT i, AI.SCORE(PROMPT('Is {{0}} {{1}}?', t, round(s, 1))), {SWEET}
        FROM (SELECT *, {OLD} AS s FROM docs WHERE {RIPE}?) WHERE s * i >= 0""")
    with tapped(servers[0]) as (url, sent):
        found = rows_and_calls(connect(endpoint=url), query)
    assert found == rows_and_calls(connect(model=TINY), query)
    assert [len(ask["heads"]) for ask in asks_in(sent)] == [40, 0]
    assert not any(ask["calls"] for ask in asks_in(sent))


def test_without_the_rewrite_each_stage_is_a_trip(servers, filled):
    with tapped(servers[0]) as (url, sent):
        connect(endpoint=url, disabled_rewrites="send_programs").sql(filled(PROGRAMS[0])).fetchall()
    assert [len(ask["calls"]) // 4 for ask in asks_in(sent)] == [40, 20]


def test_a_large_join_goes_in_slices_of_the_rows_that_reach_it():
    query = f"""SELECT count(*) FROM docs JOIN range(4000) r(j)
        ON AI.SCORE(PROMPT('Is {{0}} {{1}}?', t, j)) >= 0 WHERE {RIPE} >= 0"""
    null = fleet(2, "--set", "device=null")
    with null as (a, b), tapped(a) as (url_a, to_a), tapped(b) as (url_b, to_b):
        found = rows_and_calls(connect(endpoint=f"{url_a},{url_b}"), query)
    assert found == ([(160_000,)], 160_040)
    for first, *slices in (asks_in(to_a), asks_in(to_b)):
        assert len(slices) == 2 and all(len(ask["routine"]["lists"]) == 1 for ask in slices)
        assert sum(len(ask["routine"]["rows"]) for ask in slices) == len(first["heads"])
        assert [(len(ask["heads"]), len(ask["tails"])) for ask in slices] == [(0, 4000), (0, 0)]


def test_pairs_that_are_documents_are_sent_only_if_they_are_needed(servers):
    query = """SELECT count(*) FROM docs SEMI JOIN range(2000) r(j)
        ON AI.SCORE(PROMPT('Is {0} ripe?', t || j)) >= 0"""
    with tapped(servers[0]) as (url, sent):
        assert rows_and_calls(connect(endpoint=url), query) == ([(40,)], 40)
    assert sum(len(ask["heads"]) for ask in asks_in(sent)) == 40


def test_rows_that_share_their_first_document_still_spread(servers):
    shared = "AI.SCORE(PROMPT('Is {0} a shop?', repeat('shop ', 9 + i // 99)))"
    query = f"SELECT {OLD} FROM (SELECT * FROM docs WHERE {shared} >= 0) WHERE {RIPE} >= 0"
    with tapped(servers[0]) as (a, to_a), tapped(servers[1]) as (b, to_b):
        assert rows_and_calls(connect(endpoint=f"{a},{b}"), query)[1] == 81
    heads = [sum(len(ask["heads"]) for ask in asks_in(sent)) for sent in (to_a, to_b)]
    assert sum(heads) == 41 and min(heads) >= 15


def test_known_answers_are_not_asked_again(servers, filled):
    query = filled(PROGRAMS[10])
    rows, calls = rows_and_calls(connect(model=TINY), query)
    with tapped(servers[0]) as (url, sent):
        con = connect(endpoint=url, store_answers="all")
        _, first = rows_and_calls(con, query + " AND i < 20 AND j < 10")
        con = connect(endpoint=url, store_answers="all")
        assert rows_and_calls(con, query) == (rows, calls - first)
        assert stats(con)["stored_answers"] == first
        requests = len(asks_in(sent))
        assert rows_and_calls(con, query) == (rows, 0) and len(asks_in(sent)) == requests


@pytest.mark.parametrize("bad", ["repeat(t, 999)", "(t || 'x')::INT::VARCHAR"])
def test_a_bad_row_fails_only_if_it_is_reached(servers, filled, bad):
    here, there = connect(model=TINY), connect(endpoint=endpoint(servers))

    def query(passes):
        row = one(here, filled(f"SELECT min(i) FROM docs WHERE {RIPE}? = {passes}"))
        late = f"AI.SCORE(PROMPT('Is {{0}} old?', CASE WHEN i = {row} THEN {bad} ELSE t END))"
        return filled(f"SELECT i, {late} FROM docs WHERE {RIPE}?")

    assert there.sql(query(False)).fetchall() == here.sql(query(False)).fetchall()
    with pytest.raises(duckdb.Error, match=r"its prompt has|Could not convert"):
        there.sql(query(True)).fetchall()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_queries_make_the_calls_that_their_stages_would(servers, seed):
    queries = Queries(100 + seed)
    here = spanwise.connect(model=TINY, store_answers="none")
    # The order of predicates is learned at other moments.
    there = {"endpoint": endpoint(servers[: 1 + seed % 2]), "store_answers": "none"}
    sent = spanwise.connect(**there, disabled_rewrites="order_predicates")
    staged = spanwise.connect(**there, disabled_rewrites="order_predicates, send_programs")
    queries.fill(here, sent, staged)
    # Otherwise the partners of a UNION come in any order, and a first match sooner or later.
    sent.execute("SET threads = 1")
    staged.execute("SET threads = 1")
    middle = one(here, "SELECT median(AI.SCORE(PROMPT('Is {0} like {1}?', x, y))) FROM t1")

    def answers(con):
        total = one(con, "SELECT model_calls + stored_answers FROM spanwise_stats(total => true)")
        return total or 0

    for _ in range(40):
        query = with_calls(queries.query(), middle)
        rows = [sorted(con.execute(query).fetchall(), key=repr) for con in (here, sent, staged)]
        assert rows[1] == rows[0], query
        assert answers(sent) == answers(staged), query


def test_a_damaged_routine_is_refused_or_followed(servers, filled):
    with tapped(servers[0]) as (url, sent):
        connect(endpoint=url).sql(filled(PROGRAMS[10]) + " AND i < 4 AND j < 3").fetchall()
    [body] = bodies_in(sent)
    chance, refused = random.Random(1), 0
    for _ in range(300):
        damaged = copy.deepcopy(body)
        part = damaged["ask"]["routine"]
        while True:
            key = chance.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not (part[key] and isinstance(part[key], dict | list)) or chance.random() < 0.1:
                break
            part = part[key]
        part[key] = chance.choice([-1, -3, 0, 1, 2, 7, 99, -(2**31), 2**32, 2**63, [], [0]])
        response = call(servers[0].url, "/v1/worker/ask", damaged)
        assert response.status in (200, 400), response.text
        refused += response.status == 400
    assert 100 < refused < 290
    wait_until_idle(servers[0].url)


def test_a_routine_has_limits(servers, filled):
    with tapped(servers[0]) as (url, sent):
        connect(endpoint=url).sql(filled(PROGRAMS[0])).fetchall()
    [body] = bodies_in(sent)
    routine = body["ask"]["routine"]
    first = routine["rows"][0]
    body["ask"]["routine"] = routine | {"rows": [first] * 2049}
    assert "not whole" in refusal(servers[0].url, "/v1/worker/ask", body)["message"]
    # Seven joins inside each other, with a billion partners each, are given up.
    step = {"kind": 2, "numbers": [1], "parts": []}
    for level in range(1, 8):
        step = {"kind": 6, "numbers": [level], "parts": [step]}
    body["ask"]["routine"] = routine | {
        "root": step,
        "rows": [first | {"counts": [1] + [10**9] * 7}],
    }
    assert '"end":true' in call(servers[0].url, "/v1/worker/ask", body).text
