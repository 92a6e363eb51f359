"""The setting endpoint: SQL and span queries here, the model on servers."""

import json
import re
import signal
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

import duckdb
import pytest

import spanwise
from doors import OTHER_TINY, ROOT, TINY, failure, one, output, stats
from servers import metrics, serve, wait_for, wait_until_idle
from spanwise import choose, cross, g, map_, param, plus, repeat, system, user, vote

TABLES = """
CREATE TABLE docs AS SELECT i, 'Note ' || i * 7919 || repeat(' on pears and plums', 3 + i % 7) AS t
  FROM range(40) r(i);
CREATE TABLE fruits AS SELECT j, 'kind ' || j * 31 AS name FROM range(25) r(j);
"""
SCORES = "SELECT i, AI.SCORE(PROMPT('Is {0} ripe?', t)) FROM docs ORDER BY i"
CHAIN = """SELECT i, j, AI.SCORE(PROMPT('Is {0} sweet?', t)) FROM docs JOIN fruits
  ON AI.SCORE(PROMPT('Does {0} name {1}?', t, name)) > 0.3
  WHERE AI.SCORE(PROMPT('Is {0} ripe?', t)) > 0 ORDER BY ALL"""
QUERIES = [
    SCORES,
    CHAIN,
    "SELECT i FROM docs SEMI JOIN fruits ON AI.IF(PROMPT('Is {0} {1}?', t, name)) ORDER BY i",
    "SELECT i, j FROM docs FULL JOIN fruits ON AI.IF(PROMPT('Is {0} {1}?', t, name)) ORDER BY ALL",
    "SELECT AI.CLASSIFY(t, ['pear', 'pear tree', 'plum'], probabilities => true) FROM docs",
    "SELECT AI.CLASSIFY(t, ['a' || i, 'b'], output_mode => 'multi') FROM docs, range(2)",
    "SELECT AI.CLASSIFY(t, ['a' || k, 'b']) FROM docs, range(70) r(k) WHERE i = 0 ORDER BY k",
    "SELECT AI.EXTRACT_SPAN(t, {n: 'Which note?', f: 'What fruit?'}, on_error => 'null') FROM docs",
    "SELECT AI.MAP(t, 'Shorten it.', max_tokens => 6, temperature => 1, seed => 3) FROM docs",
    "SELECT AI.GENERATE(t, output_schema => 'ok BOOLEAN', on_error => 'null') FROM docs",
    "SELECT AI.AGG(t, 'Sum up.', max_tokens => 4) FROM docs WHERE i < 6 GROUP BY i % 2 ORDER BY 1",
    "SELECT AI.COUNT_TOKENS(t), AI.PROMPT_TEXT(PROMPT('Is {0} ripe?', t)) FROM docs",
    "SELECT AI.SCORE(PROMPT('Is {0}?', repeat(t, 300)), on_error => 'truncate') FROM docs LIMIT 2",
    "SELECT AI.SCORE(PROMPT('Is {0} ripe?', repeat(t, 300)), on_error => 'null') FROM docs LIMIT 2",
]
NOTES = [f"Note {i * 7919} is{' about pears and plums' * 3}." for i in range(24)]
SPAN_QUERIES = [
    g(
        cross(system("Judge."), plus(repeat(4, g(user("Draft"), max_tokens=9)))),
        seed=1,
        max_tokens=9,
    ),
    map_(NOTES[:6], max_tokens=7, seed=2, stop=["e"]),
    choose(cross(plus(*map(user, NOTES[:3])), user("Which?")), ["one", "two", "two or so"]),
    vote(repeat(3, g(user("Say"), max_tokens=2, seed=4))),
    '(reduce 2 (g (user "Join:" (items)) :max_tokens 5 :seed 5) "a" "b" "c" "d" "e")',
    '(seq (monad (+ (user "warm"))) (g (x (+ (user "warm")) (user "?")) :max_tokens 3 :seed 6))',
    g(user("Give"), schema={"enum": ["left", "right"]}, seed=7),
]


@contextmanager
def fleet(count, *flags):
    with ExitStack() as stack:
        yield [stack.enter_context(serve(f"tiny={TINY}", *flags)) for _ in range(count)]


@pytest.fixture(scope="module")
def servers():
    with fleet(2, "--model", f"other={OTHER_TINY}") as running:
        yield running


def endpoint(servers):
    return ",".join(server.url for server in servers)


def connect(**settings):
    return spanwise.connect(**{"store_answers": "none"} | settings).execute(TABLES)


def said(result):
    return [(made.text, made.finish_reason, made.probabilities) for made in result.generations]


@contextmanager
def tapped(server, after_request=lambda: None):
    """A relay to the server, and the bytes that clients have sent through it."""
    sent = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            def answer():
                with suppress(OSError):
                    while data := upstream.recv(65536):
                        self.request.sendall(data)
                with suppress(OSError):
                    self.request.shutdown(socket.SHUT_RDWR)

            address = ("127.0.0.1", int(server.url.rsplit(":", 1)[1]))
            with suppress(OSError), socket.create_connection(address) as upstream:
                threading.Thread(target=answer).start()
                while data := self.request.recv(65536):
                    sent.extend(data)
                    if after_request() == "hang up":
                        break
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}", sent
        finally:
            relay.shutdown()


def bodies_in(sent):
    text = sent.decode()
    return [json.JSONDecoder().raw_decode(text, m.start())[0] for m in re.finditer('{"ask":', text)]


def asks_in(sent):
    return [body["ask"] for body in bodies_in(sent)]


@pytest.mark.parametrize("count", [1, 2])
def test_sql_gives_the_local_rows_with_the_same_calls(servers, count):
    here, there = connect(model=TINY), connect(endpoint=endpoint(servers[:count]))
    for query in QUERIES:
        assert there.sql(query).fetchall() == here.sql(query).fetchall(), query
        for name in ("model_calls", "requested_tokens", "failed_rows", "cut_answers"):
            assert stats(there)[name] == stats(here)[name], (name, query)
    for server in servers:
        wait_until_idle(server.url)


def test_a_document_is_sent_once_to_one_server_and_a_partner_once_to_each():
    with fleet(2) as (a, b), tapped(a) as (url_a, to_a), tapped(b) as (url_b, to_b):
        with connect(endpoint=f"{url_a},{url_b}/v1/") as con:
            con.sql(CHAIN).fetchall()
            figures = stats(con)
        heads = [[h["tokens"] for ask in asks_in(s) for h in ask["heads"]] for s in (to_a, to_b)]
        assert len({tuple(head) for head in heads[0] + heads[1]}) == 40
        assert len(heads[0]) + len(heads[1]) == 40 and min(map(len, heads)) >= 15
        for sent in (to_a, to_b):
            assert sum(len(ask["tails"]) for ask in asks_in(sent)) == 25 + 2
        assert figures["regret_tokens"] == 0 and figures["model_calls"] > 1000


def test_a_large_join_keeps_every_server_busy_in_every_batch(servers):
    with tapped(servers[0]) as (a, to_a), tapped(servers[1]) as (b, to_b):
        with connect(endpoint=f"{a},{b}", disabled_rewrites="send_programs") as con:
            pairs = "docs JOIN range(2048) r(j) ON AI.IF(PROMPT('Is {0} {1}?', t, j))"
            one(con, f"SELECT count(*) FROM {pairs} WHERE i < 2")
        sizes = [[len(ask["calls"]) // 4 for ask in asks_in(sent)] for sent in (to_a, to_b)]
        assert sizes == [[1024, 1024]] * 2


@pytest.mark.parametrize("disabled", ["none", "send_programs"])
def test_a_lost_connection_costs_no_row(servers, disabled):
    requests = iter(range(1000))
    # With two predicates to order, the rows go in several groups.
    query = CHAIN.replace("WHERE", "WHERE AI.SCORE(PROMPT('Is {0} old?', t)) > 0 AND")
    expected = connect(model=TINY).sql(query).fetchall()
    with tapped(servers[0], lambda: next(requests) == 3 and "hang up") as (url, sent):
        assert connect(endpoint=url, disabled_rewrites=disabled).sql(query).fetchall() == expected
        assert [ask["turn"] for ask in asks_in(sent)].count(0) == 2


def kill_when_busy(server, how):
    def wait():
        wait_for(server.url, lambda now: now["vllm:num_requests_running"] > 0)
        server.process.send_signal(how)

    killer = threading.Thread(target=wait)
    killer.start()
    return killer


@pytest.mark.parametrize(("how", "stages"), [(signal.SIGKILL, 2), (signal.SIGTERM, 1)])
def test_sql_outlives_a_server(how, stages):
    query = "SELECT i, k, AI.MAP(t || k, 'Go on.', max_tokens => 60) FROM docs, range(20) r(k)"
    query += " WHERE AI.SCORE(PROMPT('Is {0} ripe?', t || k)) >= 0" * (stages - 1)
    with fleet(2, "--drain-seconds", "0") as pair:
        con = connect(endpoint=endpoint(pair))
        killer = kill_when_busy(pair[0], how)
        rows = con.sql(query).fetchall()
        killer.join()
        assert stats(con)["model_calls"] == 800 * stages
        assert pair[0].process.wait() == (0 if how == signal.SIGTERM else -how)
    assert sorted(rows) == sorted(connect(model=TINY).sql(query).fetchall())


def test_a_silent_server_is_left_out():
    with fleet(2) as pair:
        pair[0].process.send_signal(signal.SIGSTOP)
        con = connect(endpoint=endpoint(pair))
        assert con.sql(CHAIN).fetchall() == connect(model=TINY).sql(CHAIN).fetchall()
        assert stats(con)["regret_tokens"] == 0


def test_answers_that_came_before_the_last_server_died_are_kept():
    requests = iter(range(1000))
    with fleet(2) as (first, second):

        def die():
            if next(requests) == 3:
                first.process.kill()
                first.process.wait()

        with tapped(first, die) as (url, _):
            con = connect(endpoint=url, store_answers="unfinished", disabled_rewrites="fuse_stages")
            with pytest.raises(duckdb.Error, match=f"No server of the endpoint answers .{url}"):
                con.sql(CHAIN).fetchall()
        con = connect(endpoint=second.url, store_answers="unfinished")
        assert con.sql(CHAIN).fetchall() == connect(model=TINY).sql(CHAIN).fetchall()
        assert stats(con)["stored_answers"] == 40


@pytest.mark.parametrize("mode", ["balanced", "fast", "full"])
def test_span_queries_give_the_local_results(servers, mode):
    here = spanwise.Engine(model=TINY, plus_attention=mode)
    there = spanwise.Engine(endpoint=endpoint(servers), plus_attention=mode)
    for query in SPAN_QUERIES:
        expected, result = here.run(query), there.run(query)
        assert (result.text, said(result)) == (expected.text, said(expected))
        assert result.stats["model_calls"] == expected.stats["model_calls"]
        assert "".join(there.stream(query)) == expected.text


def test_rows_and_their_errors_are_the_local_ones(servers):
    inner = g(user(param("a")), max_tokens=3, temperature=0)
    query = g(user(inner, param("b")), schema={"enum": ["x", "y" * 99]}, max_tokens=9, seed=1)
    rows = [{"a": note, "b": note} for note in NOTES * 15] + [{"a": "x " * 9000, "b": ""}]
    rows = [row | {"b": f"{i}"} for i, row in enumerate(rows)]
    found = [
        spanwise.Engine(on_error="null", **where).prepare(query).run_many(rows)
        for where in ({"model": TINY}, {"endpoint": endpoint(servers)})
    ]
    here, there = ([(r.text, r.error and r.error.replace(TINY, "tiny")) for r in f] for f in found)
    assert there == here and "its prompt has" in there[-1][1]


def test_a_call_that_fails_on_its_server_is_named(servers):
    schema = json.dumps(json.dumps({"type": "string", "minLength": 200}))
    query = f'(+\n (g (user "a") :schema {schema} :max_tokens 2))'
    with pytest.raises(spanwise.Error, match=r"^Cannot run the g at line 2, column 2: its answer"):
        spanwise.Engine(endpoint=servers[0].url).run(query)


def generated(servers):
    return [wait_until_idle(server.url)["spanwise_generated_tokens_total"] for server in servers]


def served(servers, run):
    """Which of them generate anything for `run`."""
    before = generated(servers)
    run()
    return [after > earlier for after, earlier in zip(generated(servers), before, strict=True)]


def test_calls_spread_and_a_parent_goes_where_its_spans_are():
    with fleet(4) as four:
        engine = spanwise.Engine(endpoint=endpoint(four), plus_attention="fast")
        assert served(four, lambda: engine.run(map_(NOTES[:8], max_tokens=4))) == [True] * 4
        homes = set()
        for first in range(0, 24, 4):

            def ask(notes):
                query = g(cross(plus(*map(user, notes)), user("?")), max_tokens=1)
                return tuple(served(four, lambda: engine.run(query)))

            topic = NOTES[first : first + 4]
            home = ask(topic)
            for left_out in topic:
                assert ask([note for note in topic if note != left_out]) == home
            homes.add(home)
        assert all(sum(home) == 1 for home in homes)


def test_one_span_draws_a_call_but_one_that_is_in_all_does_not():
    def ask(*spans):
        query = g(plus(*(user(f"{span:>04} " * 20) for span in spans)), max_tokens=1)
        return served(four, lambda: engine.run(query)).index(True)

    with fleet(4) as four:
        engine = spanwise.Engine(endpoint=endpoint(four), plus_attention="fast")
        homes = [ask(0, n, n + 1, n + 2) for n in range(10, 330, 4)]
        assert len(set(homes)) == 4
        calm = min(range(4), key=homes.count)
        n = 10 + 4 * homes.index(calm)
        assert ask(n, 1000, 1001, 1002) == calm


def test_the_affinity_key_ignores_order_and_is_sent(servers):
    def query(*notes):
        return json.dumps(g(cross(plus(*map(user, notes)), user("?")), max_tokens=1))

    key, turned, other = (
        spanwise._core.AffinityKeys().next(query(*notes), [{}])[0]
        for notes in (NOTES[:3], NOTES[2::-1], NOTES[3:6])
    )
    assert key == turned != other
    with tapped(servers[0]) as (url, sent):
        spanwise.Engine(endpoint=url).run(query(*NOTES[:3]))
        assert f"X-Spanwise-Affinity: {key}\r\n".encode() in sent


def test_a_stream_outlives_its_server():
    query = map_(NOTES, max_tokens=300, seed=1)
    with fleet(2) as pair:
        stream = spanwise.Engine(endpoint=endpoint(pair)).stream(query)
        pieces = [next(stream)]
        pair[0].process.kill()
        pieces.extend(stream)
    assert "".join(pieces) == spanwise.Engine(model=TINY).run(query).text
    assert stream.result.stats["model_calls"] == len(NOTES)


def test_a_busy_server_is_waited_for():
    with fleet(1, "--max-requests", "1") as [server]:
        engine = spanwise.Engine(endpoint=server.url)
        with engine.stream(repeat(2000, g(user("a"), max_tokens=400))) as stream:
            next(stream)
            waiter = threading.Thread(target=lambda: results.append(engine.run(SPAN_QUERIES[0])))
            results = []
            waiter.start()
            refused = 'spanwise_requests_total{route="/v1/worker/calls",status="429"}'
            wait_for(server.url, lambda now: refused in now)
        waiter.join()
        assert results[0].text == spanwise.Engine(model=TINY).run(SPAN_QUERIES[0]).text


def test_the_budget_stops_the_work_on_the_server(servers):
    con = connect(endpoint=servers[0].url, token_budget=100)
    with pytest.raises(duckdb.Error, match="token_budget"):
        con.sql("SELECT AI.MAP(t || k, 'Go on.') FROM docs, range(50) r(k)").fetchall()
    wait_until_idle(servers[0].url)


def test_models_are_the_servers(servers):
    ask = "SELECT AI.SCORE('Is a pear a fruit?', model => ?)"
    con = connect(endpoint=endpoint(servers))
    assert one(con, ask, "other") == one(connect(), ask, OTHER_TINY)
    with pytest.raises(duckdb.Error, match=r"has no model .* It has tiny, other"):
        one(con, ask, TINY)
    with pytest.raises(duckdb.Error, match=r"precision is set to f32, but .* in int8"):
        one(connect(endpoint=servers[0].url, precision="f32"), ask, "tiny")
    with serve(f"tiny={TINY}", "--set", "precision=f32") as exact:
        con.execute(f"SET spanwise_endpoint = '{servers[0].url},{exact.url}'")
        with pytest.raises(duckdb.Error, match="would give different answers"):
            one(con, ask, "tiny")


def test_keys_come_from_the_setting_or_the_environment_and_share_nothing(monkeypatch):
    with fleet(1, "--api-key", "first", "--api-key", "second") as [server]:
        monkeypatch.delenv("SPANWISE_API_KEY", raising=False)
        with pytest.raises(duckdb.Error, match="API key is missing or wrong"):
            connect(endpoint=server.url).sql(SCORES).fetchall()
        monkeypatch.setenv("SPANWISE_API_KEY", "second,first")
        fresh = []
        for key in ("first", None, "first"):
            con = connect(endpoint=server.url, api_key=key)
            con.sql(SCORES).fetchall()
            fresh.append(stats(con)["fresh_tokens"])
        assert fresh[0] == fresh[1] > fresh[2] == 40
        assert metrics(server.url)["spanwise_cached_tokens_total"] > 0


def test_the_command_line_takes_an_endpoint_and_explains_through_it(servers):
    there = ["--set", f"endpoint={servers[0].url}"]
    example = str(ROOT / "examples/chat.span")
    assert "Speed of light" in output("run", example, "--explain", *there, closing_line=False)
    assert "KV budget" in output("sql", f"{TABLES} EXPLAIN {SCORES}", *there)
    assert "URLs between commas" in failure("sql", "SELECT 1", "--set", "endpoint=host:8000")
    with fleet(1) as [gone]:
        pass
    assert gone.url in failure("sql", "SELECT AI.IF('a')", "--set", f"endpoint={gone.url}")
