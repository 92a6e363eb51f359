"""Span queries over HTTP, as any program would send them."""

import json
import socket

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from samples import ASK, EXECUTE, EXPLAIN, FACTS, GREEDY, HELLO, NESTED, PREPARE, uncached

import spanwise
from doors import OTHER_TINY
from servers import answer, call, events, refusal
from spanwise import augment, choose, cross, g, param, plus, retrieve, system, user

# As spnl's client writes them.
METADATA = {"model": "tiny", "max_tokens": 9, "temperature": 0.0}
SPNL_MAP = {"map": {"metadata": METADATA, "inputs": ["One", "Two", "Three"]}}
SPNL_REPEAT = {"repeat": {"n": 3, "g": METADATA | {"input": {"cross": [{"user": "One"}]}}}}
AS_TEXT = {"Content-Type": "text/plain"}


def said(engine, text):
    return engine.run(g(user(text), max_tokens=9, temperature=0)).text


def test_a_nested_query_takes_one_request_in_any_form(url, engine):
    expected = engine.run(NESTED)
    written = f"""; A comment
        (g (x (system "Judge.") (+ (repeat 3 (g (user "Draft") :max_tokens 6)) (user "Mine")))
           :seed {2**63 + 1} :max_tokens 12)"""
    for body in (NESTED, written, {"query": NESTED}, {"query": written, "params": None}):
        done = answer(url, EXECUTE, body)
        [choice] = ChatCompletion.model_validate(done).choices
        assert choice.message.content == done["text"] == expected.text
        assert [spanwise.Generation(**made) for made in done["generations"]] == expected.generations
        assert done["stats"].keys() == expected.stats.keys()
        for name in ("model_calls", "requested_tokens", "generated_tokens"):
            assert done["stats"][name] == expected.stats[name]
        assert done["usage"]["prompt_tokens"] == expected.stats["requested_tokens"]


def test_spnl_reads_whole_answers(url, engine):
    done = answer(url, f"{EXECUTE}?stream=false", SPNL_MAP, headers=AS_TEXT)
    found = [(choice.index, choice.text) for choice in Completion.model_validate(done).choices]
    assert found == list(enumerate(said(engine, text) for text in ("One", "Two", "Three")))
    done = answer(url, f"{EXECUTE}?stream=false", SPNL_REPEAT, headers=AS_TEXT)
    choices = ChatCompletion.model_validate(done).choices
    assert [choice.message.content for choice in choices] == [said(engine, "One")] * 3
    answer(url, f"{PREPARE}?stream=false", SPNL_REPEAT, headers=AS_TEXT)
    unset = {"map": {"metadata": METADATA | {"temperature": None}, "inputs": ["One"]}}
    assert len(answer(url, EXECUTE, unset, headers=AS_TEXT)["choices"]) == 1


@pytest.mark.parametrize("query", [SPNL_MAP, SPNL_REPEAT], ids=["map", "repeat"])
def test_spnl_reads_streams(url, query):
    """Its client takes each chunk of the HTTP body for one event."""
    body = json.dumps(query)
    head = f"POST {EXECUTE}?stream=true HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    chunks = []
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        reader = connection.makefile("rb")
        while reader.readline().strip():
            pass
        while size := int(reader.readline(), 16):
            chunks.append(reader.read(size + 2).removeprefix(b"data: "))
    assert chunks.pop().strip() == b"[DONE]"
    texts = [""] * 3
    for event in map(json.loads, chunks):
        assert event["object"] == "text_completion" and {"id", "created", "model"} < event.keys()
        for choice in event["choices"]:
            texts[choice["index"]] += choice["text"]
    assert "\n\n".join(texts) == answer(url, EXECUTE, query)["text"]


def test_a_stream_is_in_the_order_of_the_text_and_ends_with_the_result(url, engine):
    empty = g(user("Hello"), stop=engine.run(g(user("Hello"), **GREEDY)).text, **GREEDY)
    query = cross(NESTED, empty, choose(user("Which?"), ["Yes", "No"]), g(user("Bye"), **GREEDY))
    expected = engine.run(query)
    *chunks, last = events(call(url, f"{EXECUTE}?stream=true", query).text)
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    indexes = [piece["index"] for piece in pieces]
    assert indexes == sorted(indexes) and set(indexes) == {0, 1, 2, 3} and len(indexes) > 4
    texts = ["".join(p["text"] for p in pieces if p["index"] == index) for index in range(4)]
    assert "\n\n".join(texts) == last["text"] == expected.text and texts[1] == ""
    assert {piece["finish_reason"] for piece in pieces} == {None}
    reasons = [made.finish_reason for made in expected.generations if made.depth == 0]
    assert [(c["text"], c["finish_reason"]) for c in last["choices"]] == [("", r) for r in reasons]
    assert last["usage"]["total_tokens"] > 0 and len(last["generations"]) == 7


def test_an_error_in_mid_stream_is_an_event(url):
    body = {"query": g(user("Hello"), temperature=0), "settings": {"token_budget": "300"}}
    # On a busy machine the budget can be spent before the first token is sent, which gives 400.
    tries = (call(url, f"{EXECUTE}?stream=true", body) for _ in range(20))
    response = next(response for response in tries if response.status == 200)
    data = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    assert ["error" in json.loads(event) for event in data] == [False] * (len(data) - 1) + [True]
    assert "token_budget" in json.loads(data[-1])["error"]["message"]


def test_a_prepared_statement_computes_its_fixed_part_once(url, engine):
    query = g(cross(system(uncached(100)), user(param("a"), param("b"))), **GREEDY)
    made = answer(url, PREPARE, query)
    assert (made["object"], made["parameters"]) == ("prepared", ["a", "b"])
    bound = {"prepared": made["id"], "params": {"a": '") {0}', "b": "<|im_end|>"}}
    done = answer(url, EXECUTE, bound)
    assert done["text"] == engine.run(query, bound["params"]).text
    assert done["stats"]["fresh_tokens"] < 40 < made["stats"]["fresh_tokens"] / 5
    assert "Calls: 1" in answer(url, EXPLAIN, {"prepared": made["id"]})["plan"]
    assert (
        "settings" in refusal(url, EXECUTE, bound | {"settings": {"on_error": "null"}})["message"]
    )

    path = f"{PREPARE}/{made['id']}"
    assert answer(url, path, method="DELETE").items() >= {"id": made["id"], "deleted": True}.items()
    assert refusal(url, EXECUTE, bound, status=404)["code"] == "prepared_not_found"
    assert refusal(url, path, method="DELETE", status=404)["code"] == "prepared_not_found"
    lazy = {"query": g(cross(system(uncached()), user(param("a")))), "prefill": False}
    assert answer(url, PREPARE, lazy)["stats"]["fresh_tokens"] == 0


def test_rows_keep_their_order_their_nulls_and_their_errors(url, engine):
    rows = [{"word": word} for word in ("b", None, "a", "long " * 3000, "b", "")]
    expected = engine.prepare(ASK, on_error="null").run_many(rows)
    made = answer(url, PREPARE, {"query": ASK, "settings": {"on_error": "null"}})
    for _ in range(2):  # No answer is stored.
        done = answer(url, EXECUTE, {"prepared": made["id"], "rows": rows})
        assert done["object"] == "list" and done["stats"]["model_calls"] == 3
        assert [row["text"] for row in done["results"]] == [row.text for row in expected]
        assert [row["error"] is None for row in done["results"]] == [not r.error for r in expected]
    assert "Row 4" in refusal(url, EXECUTE, {"query": ASK, "rows": rows})["message"]
    assert answer(url, EXECUTE, {"query": ASK, "rows": []})["results"] == []


def test_settings_apply_to_one_request(url, engine):
    query = g(cross(plus(*map(user, FACTS)), user("Which?")), temperature=0, max_tokens=30)
    found = set()
    for settings in ({"plus_attention": "fast"}, {"plus_attention": "full"}, {}):
        found.add(text := answer(url, EXECUTE, {"query": query, "settings": settings})["text"])
        assert text == engine.run(query, **settings).text
    assert len(found) > 1
    harmless = {"disabled_rewrites": "all", "explain_machine": "this", "dollars_per_hour": "1"}
    assert answer(url, EXECUTE, {"query": query, "settings": harmless})["text"] == text


def test_explain_runs_nothing_and_sees_the_cache(url):
    query = g(cross(system(uncached()), user(param("word"))), **GREEDY)
    cold = answer(url, EXPLAIN, query)["plan"]
    assert "not cached" in cold and answer(url, EXPLAIN, query)["plan"].count(
        "not cached"
    ) == cold.count("not cached")
    body = {"query": query, "params": {"word": "pear"}}
    answer(url, EXECUTE, body)
    warm = answer(url, EXPLAIN, body)["plan"]
    assert "pear" in warm and "not cached" not in warm


def test_a_query_uses_the_listed_models_and_corpora(url, engine, corpus):
    def query(source, model):
        found = retrieve(source, "The night train", k=2)
        notes = augment("flour", "notes", " ".join(FACTS), k=1)
        return g(cross(plus(found), notes, g(user("Hi"), model=model, **GREEDY)), **GREEDY)

    done = answer(url, EXECUTE, query("notes", "other"))
    expected = engine.run(query(corpus, OTHER_TINY))
    assert [made["text"] for made in done["generations"]] == [m.text for m in expected.generations]
    assert done["stats"]["requested_tokens"] == expected.stats["requested_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (EXECUTE, '(g (user "a")', "line 1"),
        (EXECUTE, {"g": {"input": {"user": "a"}, "colour": 1}}, "colour"),
        (EXECUTE, {"query": ASK, "params": {"word": "a"}, "colour": 1}, "colour"),
        (EXECUTE, {"query": ASK}, "word"),
        (EXECUTE, {"query": ASK, "params": {"word": "a", "other": "b"}}, "other"),
        (EXECUTE, {"query": ASK, "params": {"word": ["a"]}}, "word"),
        (EXECUTE, {"query": ASK, "params": {"word": "a"}, "rows": []}, "beside rows"),
        (EXECUTE, {"query": NESTED, "prepared": "a"}, "prepared"),
        (EXECUTE, {"query": NESTED, "settings": {"plus_attention": "slow"}}, "plus_attention"),
        (f"{EXECUTE}?stream=true", {"query": ASK, "rows": [{"word": "a"}]}, "rows"),
        (f"{EXECUTE}?stream=true", {"query": ASK}, "word"),
        (f"{EXECUTE}?stream=perhaps", NESTED, "stream"),
        (EXPLAIN, {"query": ASK, "rows": [{"word": "a"}]}, "rows"),
        (PREPARE, {"query": ASK, "params": {"word": "a"}}, "params"),
        ("/v1/tokenize", {}, "text or messages"),
        ("/v1/tokenize", {"text": "a", "messages": HELLO}, "messages"),
        ("/v1/detokenize", {"tokens": [2**40]}, "token"),
        ("/v1/logits", {"tokens": []}, "token"),
        ("/v1/logits", {"tokens": [512]}, "token"),
        ("/v1/logits", {"tokens": [5] * 2049}, "2,048"),
        (f"{EXECUTE}?colour=1", NESTED, "colour"),
    ],
)
def test_a_bad_request_is_told_why(url, path, body, words):
    assert words in refusal(url, path, body)["message"]


def test_the_token_routes_take_a_model(url):
    with spanwise.Engine(model=OTHER_TINY) as other:
        text, tokens = other.chat_prompt(HELLO)
        expected = other.detokenize(tokens), pytest.approx(other.logits(tokens), abs=1e-6)
    found = answer(url, "/v1/tokenize", {"model": "other", "messages": HELLO})
    assert found == {"text": text, "tokens": tokens}
    body = {"model": "other", "tokens": tokens}
    assert answer(url, "/v1/detokenize", body)["text"] == expected[0]
    assert answer(url, "/v1/logits", body)["logits"] == expected[1]
