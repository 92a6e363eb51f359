"""Who may use a server, what a request can reach, and the limits."""

import json
import resource
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing

import openai
import pytest
from samples import ASK, BERT, CHAT, COMPLETE, ENDLESS, EXECUTE, EXPLAIN, HELLO, PREPARE, uncached

import spanwise
from doors import TINY
from servers import (
    PROGRAM,
    answer,
    call,
    environment,
    refusal,
    send,
    serve,
    wait_for,
    wait_until_idle,
)
from spanwise import augment, choose, cross, g, map_, param, plus, repeat, retrieve, user

SHORT = {"messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
def keyed():
    with serve(
        TINY, "--api-key", "ann-key", "--api-key", "bo-key", "--max-prepared", "3"
    ) as server:
        yield server.url


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60)


def status_of(url, request):
    with connect(url) as connection:
        connection.sendall(request.encode())
        return int(connection.makefile("rb").readline().split()[1])


def start(*flags, env=None):
    return subprocess.run(
        [PROGRAM, *flags], capture_output=True, text=True, env=environment(env), timeout=60
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", "::"], "--no-auth"),
        (["--api-key", ""], "key"),
        (["--api-key", "a", "--api-key", "b", "--set", "kv_disk=1MB"], "kv_disk"),
        (["--port", "65536"], "--port"),
        (["--max-body", "big"], "--max-body"),
        (["--max-requests", "0"], "--max-requests"),
        (["--idle-seconds", "0"], "--idle-seconds"),
        (["--patience-seconds", "1.5"], "--patience-seconds"),
        (["--prepared-seconds", "-1"], "--prepared-seconds"),
        (["--drain-seconds"], "--drain-seconds"),
        (["--colour"], "--colour"),
        (["--set", "colour=red"], "colour"),
        (["--corpus", "notes"], "--corpus"),
        (["--model", "second=no-such-folder"], "no-such-folder"),
    ],
    ids=str,
)
def test_it_does_not_start_with(flags, words):
    done = start("--model", TINY, "--port", "0", *flags)
    assert done.returncode == 1 and done.stdout == ""
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: ") and words in line


def test_a_key_or_a_flag_allows_another_address(tmp_path):
    """The folder has no model, which ends each attempt before anything listens."""
    flags = ("--model", tmp_path, "--host", "0.0.0.0", "--port", "0")
    for no_key in ("", ",", " "):
        line = start(*flags, env={"SPANWISE_API_KEY": no_key}).stderr
        assert "--api-key" in line or "API key" in line
    assert "config.json" in start(*flags, "--no-auth").stderr
    assert "config.json" in start(*flags, env={"SPANWISE_API_KEY": "a"}).stderr


def test_it_listens_on_loopback_and_says_when_the_port_is_taken(url):
    assert url.startswith("http://127.0.0.1:")
    done = start("--model", TINY, "--port", port := url.rpartition(":")[2])
    assert done.returncode == 1 and done.stderr.startswith("Error: ") and port in done.stderr
    assert spanwise.__version__ in start("--version").stdout
    assert "--max-prepared" in start("--help").stdout


def test_every_route_but_three_needs_a_key(keyed):
    paths = answer(keyed, "/openapi.json")["paths"]
    paths |= {f"/v1/worker/{name}": {"post": {}} for name in ("model", "ask", "calls", "embed")}
    public = {
        path
        for path, methods in paths.items()
        for method in methods
        if call(keyed, path.replace("{id}", "a"), method=method.upper()).status != 401
    }
    assert public == {"/health", "/metrics", "/openapi.json"}
    for wrong in ("ann-ke", "ann-keyy", "ANN-KEY", "ann-key,bo-key"):
        assert wrong not in refusal(keyed, CHAT, SHORT, key=wrong, status=401)["message"]
    for header in ("ann-key", "Bearer ", "Basic ann-key"):
        refusal(keyed, CHAT, SHORT, headers={"Authorization": header}, status=401)
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{keyed}/v1", api_key="cy-key").models.list()
    answer(keyed, CHAT, SHORT, key="bo-key", headers={"Host": "models.example"})


def test_keys_come_from_the_environment_too():
    with serve(TINY, env={"SPANWISE_API_KEY": "one,two"}) as server:
        statuses = [call(server.url, "/v1/models", key=key).status for key in ("one", "two", None)]
        assert statuses == [200, 200, 401]
        assert "embedding" in call(server.url, "/v1/embeddings", {"input": "a"}, key="one").text


@pytest.mark.parametrize(
    "headers",
    [
        *({"Origin": origin} for origin in ("https://page.example", "null", "http://localhost")),
        *({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site", "same-origin")),
        *({"Host": host} for host in ("page.example", "localhost.example:80", "127.0.0.1.example")),
    ],
    ids=str,
)
def test_a_web_page_cannot_use_it(url, headers):
    refusal(url, CHAT, SHORT, headers=headers | {"Content-Type": "text/plain"}, status=403)
    refusal(url, "/metrics", headers=headers, status=403)
    preflight = call(url, CHAT, method="OPTIONS", headers=headers)
    assert preflight.status == 403 and "access-control" not in str(preflight.headers).lower()


def test_but_its_user_can(url, keyed):
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.2:1", "[::1]:8000"):
        answer(url, "/v1/models", headers={"Host": host, "Sec-Fetch-Site": "none"})
    refusal(keyed, CHAT, SHORT, key="ann-key", headers={"Origin": "null"}, status=403)


@pytest.mark.parametrize("path", [EXECUTE, PREPARE, EXPLAIN])
def test_a_query_reaches_no_file_and_no_other_model(url, path, corpus, tmp_path):
    """Each of these would run in Engine."""
    model, embedder = (str(shutil.copytree(m, tmp_path / m[-4:])) for m in (TINY, BERT))
    for query in (
        g(user("a"), model=model),
        g(cross(g(user("a"), model=model), user("b"))),
        map_(["a"], model=model),
        choose(user("a"), ["b", "c"], model=model),
        g(augment("a", "name", "text", embedding_model=embedder)),
        g(retrieve(corpus, "a")),
    ):
        response = call(url, path, query)
        assert response.status in (400, 404), query
        # The answer does not even tell whether the path exists.
        absent = json.dumps(query).replace(tmp_path.name, "x" * len(tmp_path.name))
        absent = absent.replace(corpus.parent.name, "x" * len(corpus.parent.name))
        again = call(url, path, absent)
        assert (again.status, len(again.text)) == (response.status, len(response.text))


def test_nor_does_a_field_or_a_setting(url, tmp_path):
    folder = str(shutil.copytree(TINY, tmp_path / "model"))
    for path, body in (
        (CHAT, SHORT),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/tokenize", {"text": "a"}),
        ("/v1/logits", {"tokens": [1]}),
    ):
        assert refusal(url, path, body | {"model": folder}, status=404)["code"] == "model_not_found"
    for name, value in {
        **{"model": folder, "embedding_model": BERT, "cache_dir": str(tmp_path), "endpoint": url},
        **{"store_answers": "all", "kv_disk": "1MB", "threads": "2", "api_key": "a"},
    }.items():
        body = {"query": g(user("a")), "settings": {name: value}}
        assert name in refusal(url, EXECUTE, body)["message"]


def test_nothing_of_a_request_is_logged_or_written(cache_dir):
    secret = "Zanzibar"
    with serve(TINY, "--api-key", secret) as server:
        for path, body in (
            (CHAT, {"messages": [{"role": "user", "content": secret}], "max_tokens": 4}),
            (CHAT, {"messages": secret, secret: 1}),
            (CHAT, SHORT | {"model": secret}),
            (EXECUTE, f'(g (user "{secret}"'),
            (EXECUTE, {"query": ASK, "rows": [{"word": secret}, {"word": secret * 2000}]}),
            (EXECUTE, {"query": ASK, "rows": [{"word": secret}]}),
            (f"/{secret}", None),
        ):
            assert call(server.url, path, body, key=secret).status in (200, 400, 404)
        assert secret not in call(server.url, "/metrics").text
        server.process.terminate()
        server.process.wait(60)
    assert secret not in "".join(server.log) and len(server.log) <= 3
    assert not cache_dir.exists() or not any(path.is_file() for path in cache_dir.rglob("*"))


def test_keys_share_no_kv(keyed):
    def cached(path, body):
        usages = [answer(keyed, path, body, key=f"{who}-key")["usage"] for who in ("ann", "bo") * 2]
        return [
            u["prompt_tokens_details"]["cached_tokens"] > u["prompt_tokens"] / 2 for u in usages
        ]

    spans = g(cross(plus(user(uncached(99)), user(uncached(99))), user("Which?")), max_tokens=1)
    for path, body in (
        (CHAT, {"messages": [{"role": "user", "content": uncached(99)}], "max_tokens": 1}),
        (COMPLETE, {"prompt": uncached(99), "max_tokens": 1}),
        (EXECUTE, {"query": spans, "settings": {"plus_attention": "fast"}}),
    ):
        assert cached(path, body) == [False, False, True, True], path

    query = g(cross(user(uncached()), plus(user(uncached()), user(uncached()))), max_tokens=1)
    before = answer(keyed, EXPLAIN, query, key="bo-key")["plan"]
    answer(keyed, EXECUTE, query, key="ann-key")
    after = [answer(keyed, EXPLAIN, query, key=key)["plan"] for key in ("ann-key", "bo-key")]
    assert after[0].count("not cached") < after[1].count("not cached") == before.count("not cached")


def test_prepared_statements_belong_to_a_key_and_are_limited(keyed):
    ids = [answer(keyed, PREPARE, ASK, key="ann-key")["id"] for _ in range(3)]
    full = call(keyed, PREPARE, ASK, key="ann-key")
    assert full.status == 429 and int(full.getheader("Retry-After")) > 0
    answer(keyed, PREPARE, ASK, key="bo-key")
    bound = {"prepared": ids[0], "params": {"word": "a"}}
    refusal(keyed, EXECUTE, bound, key="bo-key", status=404)
    refusal(keyed, f"{PREPARE}/{ids[0]}", method="DELETE", key="bo-key", status=404)
    answer(keyed, EXECUTE, bound, key="ann-key")
    answer(keyed, f"{PREPARE}/{ids[0]}", method="DELETE", key="ann-key")
    assert answer(keyed, PREPARE, ASK, key="ann-key")["id"] not in ids


def test_a_large_body_is_refused_before_it_is_sent():
    with serve(TINY, "--max-body", "1000") as server:
        answer(server.url, CHAT, json.dumps(SHORT).ljust(1000))
        refusal(server.url, CHAT, json.dumps(SHORT).ljust(1001), status=413)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n"
        assert status_of(server.url, f"{head}Content-Length: 10000000000\r\n\r\n") == 413
        chunks = f"258\r\n{' ' * 600}\r\n" * 2
        assert status_of(server.url, f"{head}Transfer-Encoding: chunked\r\n\r\n{chunks}") == 413
        # A client that reads only once it has sent everything still hears why.
        refusal(server.url, CHAT, " " * 20_000_000, status=413)


def test_a_small_body_cannot_ask_for_much_memory(url):
    query = repeat(1000, g(user(param("a")), max_tokens=1))
    error = refusal(url, EXECUTE, {"query": query, "rows": [{"a": "b"}] * 1000}, status=413)
    assert (error["code"], error["param"]) == ("too_many_rows", "rows")
    assert refusal(url, "/v1/tokenize", {"text": "a" * 2_000_001}, status=413)["param"] == "text"
    refusal(url, "/v1/detokenize", '{"tokens": [' + "5," * 4_000_000 + "5]}", status=413)


def test_a_request_can_lower_the_token_budget_but_not_raise_it():
    query = g(user("Hello"), temperature=0, max_tokens=200)
    with serve(TINY, "--set", "token_budget=150") as server:
        answer(server.url, EXECUTE, short := g(user("Hello"), temperature=0, max_tokens=50))
        for body in (
            {"query": query, "settings": {"token_budget": "none"}},
            {"query": query, "settings": {"token_budget": "1000"}},
            {"query": short, "settings": {"token_budget": "20"}},
        ):
            assert "token_budget" in refusal(server.url, EXECUTE, body)["message"]


def test_a_full_server_says_so_and_is_still_watched():
    with serve(TINY, "--max-requests", "2", "--set", "kv_memory=16MB") as server:
        with closing(send(server.url, COMPLETE, ENDLESS)):
            with closing(send(server.url, COMPLETE, ENDLESS)):
                wait_for(server.url, lambda now: now["spanwise_requests_in_progress"] == 2)
                busy = call(server.url, CHAT, SHORT)
                assert busy.status == 429 and int(busy.getheader("Retry-After")) > 0
                assert answer(server.url, "/health") == {"status": "ok"}
            wait_for(server.url, lambda now: now["spanwise_requests_in_progress"] == 1)
            answer(server.url, CHAT, SHORT)
        wait_until_idle(server.url)


def test_connections_are_limited():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    request = "GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serve(TINY) as server, ExitStack() as stack:
        for _ in range(1024):
            connection = stack.enter_context(connect(server.url))
            connection.sendall(request.encode())
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert status_of(server.url, request) == 429


def test_what_is_not_a_request(url):
    refusal(url, "/v1/nothing", status=404)
    wrong = call(url, CHAT)
    assert (wrong.status, wrong.getheader("Allow")) == (405, "POST")
    answer(url, "/health", headers={"X-Padding": "a" * 15_000})
    refusal(url, "/health", headers={"X-Padding": "a" * 17_000}, status=431)
    assert status_of(url, "Good morning\r\n\r\n") == 400
    many = json.dumps(SHORT | {"metadata": {str(n): "" for n in range(1025)}})
    twice = '{"messages": [{"role": "user", "content": "a", "content": "b"}]}'
    deep = '{"metadata": ' + "[" * 100_000 + "]" * 100_000 + "}"
    broken = b'{"messages": [{"role": "user", "content": "\xff"}]}'
    for path in (CHAT, EXECUTE):
        for body in ("", "{", "[]", "null", many, twice, deep, broken, b"(\xff", '{"\\ud800": 1}'):
            refusal(url, path, body)


def test_a_connection_serves_one_request_after_another(url):
    with closing(send(url, CHAT, SHORT | {"stream": True})) as connection:
        first = connection.sock
        for body, status in ((SHORT, 200), ({"colour": 1}, 200), (SHORT, 400), (SHORT, 200)):
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (status, True)
            connection.request("POST", CHAT, json.dumps(body))
        assert connection.sock is first
    # curl asks this before it sends a large body.
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\nExpect: 100-continue"
    assert status_of(url, f"{head}\r\n\r\n") == 100
