"""Client against Engine, and against servers that fail."""

import json
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from samples import ASK, COMPLETE, ENDLESS, ENDLESS_QUERY, FACTS, GREEDY, HELLO, NESTED, uncached

from doors import TINY
from servers import call, metrics, send, serve, wait_for, wait_until_idle
from spanwise import (
    Client,
    Engine,
    Error,
    _core,
    choose,
    cross,
    g,
    map_,
    param,
    plus,
    system,
    user,
    vote,
)

ROWS = [{"word": f"word {n}", "ignored": n} for n in range(40)]


def served(url, route, status=200):
    name = f'spanwise_requests_total{{route="/v1/query/{route}",status="{status}"}}'
    return wait_until_idle(url).get(name, 0)


def outcomes(results):
    return [(result.text, result.error) for result in results]


def unseeded(result):
    """A choose or a vote reports a seed that is drawn for each run."""
    return repr([replace(m, seed=0) if m.probabilities else m for m in result.generations])


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def dead():
    """The URL of a port that is ours, and where nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@contextmanager
def gateway(reply, tls=None):
    """A server whose `reply(handler, body)` gives a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, text = reply(self, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(text.encode())

        do_DELETE = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(url, request, body):
    response = call(url, request.path.removeprefix("/team"), body, method=request.command)
    return response.status, response.text


def test_it_has_the_methods_of_engine():
    assert {name for name in vars(Client) if name[0] != "_"} == {
        name for name in vars(Engine) if name[0] != "_"
    }


@pytest.mark.parametrize(
    "query",
    [
        NESTED,
        map_(["a", "é€😀", "c"], seed=3, max_tokens=20),
        cross(choose(user("Which?"), ["Yes", "No"]), vote(*[g(user("a"), seed=1, **GREEDY)] * 2)),
        '(g (user "Hello") :seed 7 :schema "{\\"enum\\": [1, 2]}")',
    ],
    ids=["nested", "map", "labels", "s_expression"],
)
def test_results_are_the_engines(client, engine, query):
    expected = engine.run(query)
    with client.stream(query) as stream:
        assert "".join(stream) == expected.text
    for result in (client.run(query), stream.result):
        assert result.text == expected.text and result.error is None
        assert result.stats.keys() == expected.stats.keys()
        assert result.stats["requested_tokens"] == expected.stats["requested_tokens"]
        assert unseeded(result) == unseeded(expected)


def test_so_is_everything_else(client, engine):
    text = "é <|im_end|>\0 😀"
    assert client.tokenize(text) == (tokens := engine.tokenize(text))
    assert client.detokenize(tokens[:-1]) == engine.detokenize(tokens[:-1])
    assert client.chat_prompt(HELLO) == engine.chat_prompt(HELLO)
    assert client.logits(tokens) == engine.logits(tokens)
    for texts in ([], [*FACTS, ""], [str(n) for n in range(2050)]):
        assert client.embed(texts) == engine.embed(texts)
    query = g(plus(user(uncached()), user(param("word"))))
    tree = engine.explain(query, {"word": 7}, plus_attention="full").split("[")[0]
    assert client.explain(query, {"word": 7}, plus_attention="full").startswith(tree)


def test_so_are_prepared_queries(url, engine):
    rows = [*ROWS, {"word": None}, {"word": 1.5}, {"word": "long " * 3000}]
    local = engine.prepare(ASK, on_error="null")
    with Client(f"{url}/v1/", on_error="null") as client:
        remote = client.prepare(ASK)
        assert remote.parameters == local.parameters
        assert remote.run({"word": 1}).text == local.run({"word": 1}).text
        assert "".join(remote.stream({"word": 2})) == local.run({"word": 2}).text
        assert "pear" in remote.explain({"word": "pear"})
        results, expected = remote.run_many(iter(rows)), local.run_many(rows)
        assert [(r.text, bool(r.error)) for r in results] == [
            (r.text, bool(r.error)) for r in expected
        ]
        for name in ("model_calls", "requested_tokens", "failed_rows"):
            assert results.stats[name] == results[0].stats[name] == expected.stats[name]
        assert remote.run_many([]) == []
    for use in (lambda: remote.run({"word": 1}), lambda: client.run(NESTED)):
        with pytest.raises(Error, match="closed"):
            use()


@pytest.mark.parametrize(
    "use",
    [
        lambda door: door.run('(g (user "a")'),
        lambda door: door.run(ASK),
        lambda door: door.run(ASK, {"word": "\ud800"}),
        lambda door: door.run(ASK, {"word": "a"}, plus_attention="slow"),
        lambda door: list(door.stream(ASK, {"word": "a", "other": "b"})),
        lambda door: door.prepare(ASK).run_many([{}]),
        lambda door: door.embed("a"),
        lambda door: door.chat_prompt([{"role": "user"}]),
    ],
)
def test_so_are_errors(client, engine, use):
    with pytest.raises(Error) as expected:
        use(engine)
    with pytest.raises(Error) as raised:
        use(client)
    assert str(raised.value) == str(expected.value)


def test_its_own_errors(client, dead):
    for bad in ("", [], "localhost:80", "ftp://a", "http://", "http://a:b", "http://me:pw@a", [1]):
        with pytest.raises(Error, match="URL"):
            Client(bad)
    with pytest.raises(Error, match="API key"):
        Client(dead, "two\nlines")
    with pytest.raises(Error, match="--corpus"):
        client.index(["notes"], "corpus")
    with pytest.raises(Error, match="threads"):
        client.run(NESTED, threads=1)
    with pytest.raises(Error, match=f"{dead}: Connection refused"):
        Client(dead).run(NESTED)
    with gateway(lambda *_: (200, "<html>")) as other, pytest.raises(Error, match="not a JSON"):
        Client(other).run(NESTED)


def test_it_sends_its_key_and_takes_its_statements_away(monkeypatch):
    with serve(TINY, "--api-key", "secret", "--max-prepared", "1") as server:
        monkeypatch.setenv("SPANWISE_API_KEY", "secret")
        with pytest.raises(Error, match="key"):
            Client(server.url, "wrong").run(NESTED)
        with Client(server.url) as client:
            client.prepare(ASK).run({"word": "dropped"})
            (closed := client.prepare(ASK)).close()
            kept = client.prepare(ASK)
            with pytest.raises(Error, match="prepared"):
                client.prepare(ASK)
        assert Client(server.url).prepare(ASK).parameters == kept.parameters == closed.parameters


def test_a_server_with_no_room_for_a_statement_still_runs_it(url, engine):
    with serve(TINY, "--max-prepared", "0") as full, gateway(lambda *a: forward(to, *a)) as front:
        to = url
        prepared = Client(front).prepare(ASK)
        to = full.url
        assert prepared.run({"word": "a"}).text == engine.run(ASK, {"word": "a"}).text
        assert served(full.url, "prepare", 429) == served(full.url, "execute") == 1


def test_rows_are_split_to_fit_the_body_limit(engine):
    rows = [{"word": f"{n} " * 40} for n in range(100)]
    expected = engine.prepare(ASK).run_many(rows)
    with serve(TINY, "--max-body", "4000") as server:
        prepared = Client(server.url).prepare(ASK)
        results = prepared.run_many(rows)
        assert outcomes(results) == outcomes(expected) and served(server.url, "execute") == 4
        assert results.stats["requested_tokens"] == expected.stats["requested_tokens"]
        with pytest.raises(Error, match=r"^Row 101 failed"):
            prepared.run_many([*rows, {"word": "\x7f" * 2100}])
        with pytest.raises(Error, match="4,000"):
            prepared.run_many([*rows, {"word": "a" * 10_000_000}])


def test_spans_choose_the_server_in_any_order(engine):
    with serve(TINY) as one, serve(TINY) as two:
        urls = [one.url, two.url]
        for _ in range(24):
            spans = [user(uncached()) for _ in range(2)]
            first = Client(urls).run(g(plus(*spans), max_tokens=1), plus_attention="fast")
            again = g(cross(plus(*spans[::-1]), user("Why?")), max_tokens=1)
            second = Client(",".join(urls[::-1])).run(again, plus_attention="fast")
            assert second.stats["fresh_tokens"] < first.stats["fresh_tokens"] / 3
        before = [served(url, "execute") for url in urls]
        assert min(before) > 0

        query = g(cross(system("Be brief."), plus(user(param("word")))), **GREEDY)
        prepared = Client(urls).prepare(query)
        expected = outcomes(engine.prepare(query).run_many(ROWS))
        assert outcomes(prepared.run_many(ROWS)) == expected
        assert [served(url, "execute") for url in urls] == [count + 1 for count in before]
        one.process.kill()
        one.process.wait()
        results = prepared.run_many(ROWS)
        assert outcomes(results) == expected and results.stats["model_calls"] == len(ROWS)


def test_a_gateway_sees_the_affinity_over_tls(url, engine, tmp_path):
    pem = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    command = [*command.split(), "subjectAltName=IP:127.0.0.1", "-keyout", pem[0], "-out", pem[1]]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem[1], pem[0])
    seen = []

    def reply(request, body):
        seen.append((request.path, request.headers["X-Spanwise-Affinity"]))
        return forward(url, request, body)

    with gateway(reply, tls) as front:
        with pytest.raises(Error, match="certificate"):
            Client(front).run(NESTED)
        client = Client(f"{front}/team/v1", ssl_context=ssl.create_default_context(cafile=pem[1]))
        for spans in (FACTS, FACTS[::-1], ["Other"]):
            query = g(plus(*map(user, spans)), **GREEDY)
            assert client.run(query).text == engine.run(query).text
        assert client.tokenize(long := "a b " * 300_000) == engine.tokenize(long)
    assert seen[0] == seen[1] != seen[2]
    assert seen[0][0] == "/team/v1/query/execute" and len(bytes.fromhex(seen[0][1])) == 8


def test_queries_that_share_half_their_spans_share_a_key(url):
    seen = []

    def reply(request, body):
        seen.append(request.headers["X-Spanwise-Affinity"])
        return forward(url, request, body)

    with gateway(reply) as front, Client(front) as client:
        for spans in ("abcd", "cdef", "efgh", "wxyz"):
            client.run(g(plus(*map(user, spans)), max_tokens=1))
    assert seen[0] == seen[1] == seen[2] != seen[3]


def test_it_prepares_again_or_does_without(url, engine):
    expected = engine.run(ASK, {"word": "a"}).text
    seen, losses = [], 1

    def reply(request, body):
        nonlocal losses
        fields = json.loads(body or "{}")
        seen.append("prepare" if "prefill" in fields else next(iter(fields), "delete"))
        if "prepared" in fields and losses:
            losses -= 1
            call(url, f"/v1/query/prepare/{fields['prepared']}", method="DELETE")
        return forward(url, request, body)

    with gateway(reply) as front, Client(front) as client:
        prepared = client.prepare(ASK)
        assert [prepared.run({"word": "a"}).text for _ in range(2)] == [expected] * 2
        assert seen == ["prepare", "prepared", "delete", "prepare", "prepared", "prepared"]
        losses = 100
        assert prepared.run({"word": "a"}).text == expected and seen[-1] == "query"


@pytest.mark.parametrize("status", [429, 502, 503])
def test_it_moves_on_from_a_server_that_cannot_answer(url, engine, dead, status):
    asked = []
    with gateway(lambda *_: asked.append(1) or (status, "<html>")) as failing:
        client = Client([dead, failing, url])
        assert [client.tokenize("a") for _ in range(3)] == [engine.tokenize("a")] * 3
    assert len(asked) == (3 if status == 429 else 1)  # Only a busy one is soon worth another try.


def test_it_waits_for_a_busy_server_but_not_for_ever(engine):
    with serve(TINY, "--max-requests", "1", "--set", "kv_memory=16MB") as server:
        with closing(send(server.url, COMPLETE, ENDLESS)) as hog:
            wait_for(server.url, lambda now: now["spanwise_requests_in_progress"])
            with pytest.raises(Error, match="No server could answer"):
                Client(server.url, wait_seconds=0.1).run(NESTED)
            refusals = 'spanwise_requests_total{route="/v1/query/execute",status="429"}'
            before = metrics(server.url)[refusals]

            def leave_once_refused(_):
                if metrics(server.url)[refusals] > before:
                    hog.close()

            result = Client(server.url).run(NESTED, progress=leave_once_refused)
        assert result.text == engine.run(NESTED).text


@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_stream_that_breaks_off_never_repeats_text(url, engine, is_seeded):
    query = map_(["a", "b"], max_tokens=40, **({"seed": 1} if is_seeded else {}))
    broken = []

    def reply(request, body):
        status, text = forward(url, request, body)
        if not broken:
            broken.append(True)
            return status, text[: text.rindex("data: {")].rpartition("data: {")[0]
        return status, text

    with gateway(reply) as one, gateway(reply) as two:
        stream = Client([one, two]).stream(query)
        if is_seeded:
            assert "".join(stream) == stream.result.text == engine.run(query).text
        else:
            with pytest.raises(Error, match="differs"):
                list(stream)
    assert broken


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_outlives_its_server(engine, number):
    query = map_(list("abcdefgh"), max_tokens=1900, temperature=0)
    with serve(TINY, "--drain-seconds", "0") as one, serve(TINY, "--drain-seconds", "0") as two:
        [key] = _core.AffinityKeys().next(json.dumps(query), [{}])
        ranked = _core.rank_servers(key, [one.url, two.url])
        used, spare = (one, two) if ranked[0] == one.url else (two, one)
        stream = Client([one.url, two.url]).stream(query)
        text = next(stream)
        used.process.send_signal(number)
        assert text + "".join(stream) == engine.run(query).text
        assert served(spare.url, "execute") == 1


def test_closing_a_stream_or_raising_in_progress_stops_the_work(client, url):
    left = served(url, "execute", 499)
    with client.stream(ENDLESS_QUERY) as stream:
        next(stream)
    assert served(url, "execute", 499) == left + 1

    def stop(figures):
        if metrics(url)["vllm:num_requests_running"]:
            raise ZeroDivisionError(figures["seconds"], figures["fresh_tokens"])

    with pytest.raises(ZeroDivisionError):
        client.run(ENDLESS_QUERY, progress=stop)
    prepared = client.prepare(g(user(param("n")), max_tokens=1900, temperature=2))
    assert served(url, "execute", 499) == left + 2
    with pytest.raises(ZeroDivisionError):
        prepared.run_many(({"n": n} for n in range(8000)), progress=stop)
    assert served(url, "execute", 499) == left + 3


def test_ctrl_c_drops_the_connection(url):
    code = f"""
import json, signal, sys, spanwise
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    spanwise.Client({url!r}).run(json.loads(input()))
except KeyboardInterrupt:
    sys.exit(input())
"""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        print(json.dumps(ENDLESS_QUERY), file=child.stdin, flush=True)
        wait_for(url, lambda now: now["vllm:num_requests_running"])
        child.send_signal(signal.SIGINT)
        wait_until_idle(url)
        assert child.communicate("Still alive\n")[1] == "Still alive\n"
