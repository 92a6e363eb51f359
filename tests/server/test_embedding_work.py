"""Embeddings beside a server's other work, and through the setting endpoint."""

import json
import shutil
from contextlib import closing

import duckdb
import pytest
from samples import BERT, CHAT, COMPLETE, ENDLESS, EXECUTE, FACTS, HELLO
from test_endpoint import NOTES, connect, endpoint, fleet, tapped

import spanwise
from doors import TINY, one, stats
from servers import answer, call, metrics, refusal, send, serve, wait_for, wait_until_idle
from spanwise import _hub, augment, cross, g, param, retrieve, user

WAITING, RUNNING = "vllm:num_requests_waiting", "vllm:num_requests_running"
EMBED, WORKER = "/v1/embeddings", "/v1/worker/embed"
SERVED = f'spanwise_requests_total{{route="{WORKER}",status="200"}}'
# With a real model, each is minutes of work.
LONG = [f"{n} {'pears and plums ' * 50}" for n in range(2048)]
BULKS = [
    (EMBED, {"input": LONG}),
    (EMBED, {"input": "\n\n".join(LONG)}),
    (EXECUTE, g(augment("a", "name", "\n\n".join(LONG)), max_tokens=1)),
]
VECTORS = "SELECT AI.EMBED(t || k) FROM docs, range(8) r(k) ORDER BY i, k"


@pytest.fixture(scope="module")
def slow():
    folder = _hub.find_embedder("sentence-transformers/all-MiniLM-L6-v2")
    with serve(TINY, "--embedding-model", f"real={folder}") as server:
        yield server.url


@pytest.fixture(scope="module")
def servers():
    with fleet(2, "--embedding-model", f"bert={BERT}") as running:
        yield running


def small_answers(url):
    greedy = {"temperature": 0, "max_tokens": 4}
    return [
        answer(url, EMBED, {"input": FACTS})["data"],
        answer(url, CHAT, {"messages": HELLO} | greedy)["choices"],
        answer(url, EXECUTE, g(augment("cats", "facts", " ".join(FACTS)), **greedy))["text"],
    ]


@pytest.mark.parametrize(("path", "body"), BULKS, ids=["texts", "one_long_text", "augment"])
def test_small_requests_pass_a_large_one_which_goes_on_until_its_client_leaves(slow, path, body):
    expected, gone = small_answers(slow), f'spanwise_requests_total{{route="{path}",status="499"}}'
    before = metrics(slow).get(gone, 0)
    with closing(send(slow, path, body)):
        wait_for(slow, lambda now: now[WAITING] > 1500 and now[RUNNING])
        assert small_answers(slow) == expected
        left = metrics(slow)[WAITING]
        assert left > 1000
        wait_for(slow, lambda now: now[WAITING] < left - 2)
        assert f'{WAITING}{{model_name="real"}} ' in call(slow, "/metrics").text
    wait_for(slow, lambda now: now.get(gone, 0) == before + 1)
    wait_until_idle(slow)


def test_a_large_request_ends_beside_endless_generation(url, engine):
    texts = [str(n) for n in range(500)]
    with closing(send(url, COMPLETE, ENDLESS)), spanwise.Client(url) as client:
        wait_for(url, lambda now: now[RUNNING])
        assert client.embed(texts) == engine.embed(texts)
        assert metrics(url)[RUNNING]


def test_every_door_reads_all_of_a_long_text(servers, engine):
    texts = [LONG[0] * 2 + ending for ending in ("cats", "trains")]
    expected = engine.embed(texts)
    assert expected[0] != expected[1]
    assert spanwise.Client(servers[0].url).embed(texts) == expected
    assert spanwise.Engine(endpoint=endpoint(servers)).embed(texts) == expected


def test_sql_gives_the_local_values_from_every_server(servers):
    here = connect(model=TINY, embedding_model=BERT)
    # No model of this name is here.
    there = connect(endpoint=endpoint(servers), embedding_model="bert")
    for query in (
        VECTORS,
        "SELECT AI.EMBED(repeat(t, 30)), AI.EMBED(''), AI.EMBED(NULL) FROM docs",
        "SELECT AI.EMBED(repeat(t, 30), on_error => 'truncate') FROM docs",
        "SELECT AI.SIMILARITY(t, name) FROM docs, fruits ORDER BY i, j",
        "FROM docs JOIN fruits ON AI.IF(PROMPT('{0} {1}?', t, name), recall => 0.5) ORDER BY ALL",
    ):
        before = [metrics(server.url).get(SERVED, 0) for server in servers]
        assert there.sql(query).fetchall() == here.sql(query).fetchall(), query
        assert stats(there)["embedded_texts"] == stats(here)["embedded_texts"] > 0
        for server, earlier in zip(servers, before, strict=True):
            assert wait_until_idle(server.url)[SERVED] > earlier


def test_vectors_stored_here_serve_an_endpoint(servers):
    connect(embedding_model=BERT, store_answers="all").sql(VECTORS).fetchall()
    con = connect(endpoint=servers[0].url, store_answers="all")
    con.sql(VECTORS).fetchall()
    assert (stats(con)["stored_answers"], stats(con)["embedded_texts"]) == (320, 0)


def test_vectors_outlive_a_server(servers):
    with fleet(1, "--embedding-model", f"bert={BERT}") as [doomed]:

        def die():
            if sent.count(WORKER.encode()) == 2:
                doomed.process.kill()
                doomed.process.wait()

        with tapped(doomed, die) as (url, sent):
            rows = connect(endpoint=f"{url},{servers[0].url}").sql(VECTORS).fetchall()
        assert doomed.process.poll() is not None
    assert rows == connect(embedding_model=BERT).sql(VECTORS).fetchall()


def test_retrieval_gives_the_local_results_and_embeds_rows_together(servers, engine, corpus):
    rows = [{"q": q} for q in (*NOTES, *FACTS, "", None)]
    for search in (retrieve(corpus, param("q"), k=1), augment(param("q"), "n", LONG[0] * 4, k=2)):
        query = g(cross(search, user("?")), temperature=0, max_tokens=4)
        expected = [engine.run(query, row).text for row in rows[:-1]]
        with tapped(servers[0]) as (url, sent):
            there = spanwise.Engine(endpoint=url, store_answers="none")
            assert [r.text for r in there.prepare(query).run_many(rows)[:-1]] == expected
            assert 1 <= sent.count(WORKER.encode()) <= 2 and b'"is_urgent":true' not in sent
            assert there.run(query, rows[0]).text == expected[0]
            assert b'"is_urgent":true' in sent.rsplit(WORKER.encode())[-1].split(b"POST")[0]


def test_a_corpus_made_through_an_endpoint_is_the_local_one(servers, corpus, tmp_path):
    there = spanwise.Engine(endpoint=endpoint(servers))
    there.index(sorted(corpus.parent.glob("*.txt")), tmp_path / "corpus")
    with serve(TINY, "--embedding-model", BERT, "--corpus", f"c={tmp_path / 'corpus'}") as server:
        query = g(retrieve("c", f"1: {FACTS[1]}", k=1))
        assert '"1: The night' in spanwise.Client(server.url).explain(query)


def test_a_missing_or_different_model_is_named(servers, slow, corpus, tmp_path):
    with pytest.raises(duckdb.Error, match=r"no embedding model .other.*It has bert.*Name theirs"):
        one(connect(endpoint=servers[0].url), "SELECT AI.EMBED('a', model => 'other')")
    with fleet(1) as [bare], pytest.raises(spanwise.Error, match="each with --embedding-model"):
        spanwise.Engine(endpoint=bare.url).run(g(retrieve(corpus, "a")))
    with pytest.raises(spanwise.Error, match="the servers' real has other files"):
        spanwise.Engine(endpoint=slow).run(g(retrieve(corpus, "a")))
    pooled = shutil.copytree(BERT, tmp_path / "bert")
    (pooled / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    with fleet(1, "--embedding-model", f"bert={pooled}") as [odd]:
        con = connect(endpoint=endpoint([servers[0], odd]))
        with pytest.raises(duckdb.Error, match="need the same embedding model"):
            con.sql(VECTORS).fetchall()


def test_the_worker_checks_the_model_and_the_tokens(servers):
    url, body = servers[0].url, {"version": 2, "model": "bert"}
    line = call(url, "/v1/worker/model", body | {"embeds": True}).text
    body |= {"identity": json.loads(line)["model"]["identity"], "is_urgent": False}
    assert call(url, WORKER, body | {"texts": [[5], []]}).status == 200
    for texts in ([[-1]], [[361]], [[5] * 127], [[5]] * 33, [["a"]], 5):
        refusal(url, WORKER, body | {"texts": texts})
    other = {"texts": [[5]], "identity": {"low": 1, "high": 2}}
    assert "not the one that the client began with" in refusal(url, WORKER, body | other)["message"]
