import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spanwise
from doors import SMOL, TINY

QUERY = {"g": {"input": {"user": "Hello"}, "max_tokens": 6, "temperature": 0}}


@pytest.fixture
def engine():
    with spanwise.Engine(model=TINY) as engine:
        yield engine


def test_a_query_is_a_dict_json_or_an_s_expression(engine):
    result = engine.run(QUERY)
    assert [(g.text, g.finish_reason) for g in result.generations] == [(result.text, "length")]
    assert (result.stats["model_calls"], result.stats["generated_tokens"]) == (1, 6)
    prompt = engine.chat_prompt([{"role": "user", "content": "Hello"}])[1]
    assert result.stats["requested_tokens"] == len(prompt)
    forms = [json.dumps(QUERY), '(g (user "Hello") :max_tokens 6 :temperature 0)'] * 3
    with ThreadPoolExecutor(3) as pool:
        assert {other.text for other in pool.map(engine.run, forms)} == {result.text}


def test_greedy_text_follows_the_logits(engine):
    ids = engine.chat_prompt([{"role": "user", "content": "Hello"}])[1]
    for _ in range(6):
        logits = engine.logits(ids)
        ids.append(logits.index(max(logits)))
    assert engine.detokenize(ids[-6:]) == engine.run(QUERY).text


def test_text_needs_no_weights(tmp_path):
    shutil.copytree(TINY, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    engine = spanwise.Engine(model=tmp_path / "m")
    assert engine.detokenize(engine.tokenize("Grüße\0 🙂")) == "Grüße\0 🙂"
    assert "Hello" in engine.chat_prompt([{"role": "user", "content": "Hello"}])[0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.run({"g": {1, 2}}), "JSON"),
        (lambda e: e.run("(g"), "line 1"),
        (lambda e: e.tokenize("\ud800"), "UTF-8"),
        (lambda e: e.detokenize([-1]), "no token -1"),
        (lambda e: e.logits([2**40]), "no token"),
        (lambda e: e.logits([]), "at least one"),
        (lambda e: e.logits([1] * 100000), "100,000 tokens"),
        (lambda e: e.chat_prompt([{"role": "tool", "content": ""}]), "tool"),
        (lambda e: e.chat_prompt([{"role": "user"}]), "content"),
        (lambda e: (e.close(), e.tokenize("a")), "closed"),
        (lambda _: spanwise.Engine(modle=TINY), "modle"),
        (lambda _: spanwise.connect(threads=-1), "threads"),
    ],
)
def test_failures_are_one_type(engine, call, cause):
    with pytest.raises(spanwise.Error, match=cause):
        call(engine)


def test_closing_returns_the_memory():
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    with spanwise.Engine(model=SMOL) as engine:
        assert engine.run(QUERY).text
        loaded = resident_mb()
    assert resident_mb() < loaded - 100
