"""OpenAI's routes, through its own client. The expected answers come from Engine's logits."""

import json
from collections import Counter

import jsonschema
import numpy as np
import openai
import pytest
from samples import CHAT, COMPLETE, FACTS, GREEDY, HELLO, uncached

import spanwise
from doors import OTHER_TINY, ROOT
from servers import answer, call, events, refusal, serve

END_OF_TURN = 2
# OpenAI's client calls the completions route that.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def log_softmax(logits):
    logits = np.array(logits, np.float64)
    return logits - np.logaddexp.reduce(logits)


def greedy(engine, prompt, count, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    made = []
    for _ in range(count):
        logits = np.array(engine.logits(prompt + made))
        for token, bias in (logit_bias or {}).items():
            logits[int(token)] += bias
        for token, times in Counter(made).items():
            logits[token] -= presence_penalty + frequency_penalty * times
        made.append(int(logits.argmax()))
    return made


def chat(api, messages=HELLO, model="tiny", **fields):
    return api.chat.completions.create(model=model, messages=messages, extra_body=fields)


def texts(completion):
    assert [choice.index for choice in completion.choices] == list(range(len(completion.choices)))
    return [c.message.content if hasattr(c, "message") else c.text for c in completion.choices]


@pytest.fixture
def hello(engine):
    return engine.chat_prompt(HELLO)[1]


def test_a_chat_is_the_models_greedy_answer(api, engine, hello):
    done = chat(api, **GREEDY)
    assert texts(done) == [engine.detokenize(greedy(engine, hello, 8))]
    assert texts(done) == [engine.run(spanwise.g(spanwise.user("Hello"), **GREEDY)).text]
    assert (done.object, done.model) == ("chat.completion", "tiny")
    assert (done.choices[0].message.role, done.choices[0].finish_reason) == ("assistant", "length")
    usage = done.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(hello), 8)
    assert usage.total_tokens == len(hello) + 8


def test_roles_and_parts_make_the_same_prompt_as_in_python(api, engine):
    plain = [("system", "Be brief."), ("user", "A <|im_end|>"), ("assistant", "B"), ("user", "C")]
    plain = [{"role": role, "content": content} for role, content in plain]
    dressed = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
    dressed[0]["role"] = "developer"
    prompt = engine.chat_prompt(plain)[1]
    for messages in (plain, dressed):
        done = chat(api, messages, **GREEDY)
        assert done.usage.prompt_tokens == len(prompt)
        assert texts(done) == [engine.detokenize(greedy(engine, prompt, 8))]


def test_usage_counts_cached_tokens(api):
    messages = [{"role": "user", "content": uncached(100)}]
    first, second = (chat(api, messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 70 < first.prompt_tokens / 4
    assert second.prompt_tokens_details.cached_tokens >= second.prompt_tokens - 1


def test_where_an_answer_ends(api):
    def ending(messages=HELLO, **fields):
        done = chat(api, messages, temperature=0, **fields)
        return done.choices[0].finish_reason, done.usage.completion_tokens, texts(done)[0]

    assert ending(ignore_eos=True)[:2] == ("length", 1024)
    assert ending(max_completion_tokens=3) == ending(max_tokens=3)
    assert ending(logit_bias={END_OF_TURN: 100})[::2] == ("stop", "")
    assert ending(logit_bias={END_OF_TURN: 100}, ignore_eos=True, max_tokens=5)[:2] == ("length", 5)
    whole = ending(max_tokens=20)[2]
    # Neighbouring places, so that some lie inside tokens and some across them.
    stops = [whole[at : at + 3] for at in range(len(whole) - 2)]
    stops = [stop for stop in stops if stop.isascii()][:12]
    assert len(stops) > 5
    for stop in stops:
        for given in (stop, ["never ever", stop]):
            assert ending(max_tokens=20, stop=given)[::2] == ("stop", whole[: whole.index(stop)])


def test_the_context_ends_an_answer_and_refuses_a_prompt(api):
    done = api.completions.create(
        model="tiny", prompt=[50] * 2040, max_tokens=100, extra_body={"ignore_eos": True}
    )
    assert done.choices[0].finish_reason == "length" and done.usage.completion_tokens in (8, 9)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="2,048"):
            api.completions.create(model="tiny", prompt=[50] * 2049, stream=stream)


@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, -(2**63)])
def test_a_seed_repeats_different_samples(api, seed):
    samples = texts(chat(api, n=4, seed=seed, max_tokens=12))
    assert len(set(samples)) == 4
    assert texts(chat(api, n=4, seed=seed, max_tokens=12)) == samples
    assert texts(chat(api, n=4, seed=seed ^ 1, max_tokens=12)) != samples
    assert texts(chat(api, n=4, max_tokens=12)) != texts(chat(api, n=4, max_tokens=12))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.3},
        {"top_p": 0.6, "temperature": 0.5},
        {"top_k": 6, "top_p": 0.7, "temperature": 2},
    ],
    ids=str,
)
def test_samples_follow_the_shaped_distribution(api, engine, hello, fields):
    logprobs = log_softmax(engine.logits(hello))
    order = np.argsort(-logprobs)
    shares = np.exp(
        log_softmax(logprobs[order][: fields.get("top_k")] / fields.get("temperature", 1))
    )
    shares[np.cumsum(shares) - shares >= fields.get("top_p", 1)] = 0
    shares[shares < shares[0] * fields.get("min_p", 0)] = 0
    expected = Counter()  # Several tokens may have one text.
    for token, share in zip(order, shares / shares.sum(), strict=False):
        if share:
            expected[engine.detokenize([int(token)])] += share

    drawn = Counter()
    for seed in range(8):
        drawn.update(texts(chat(api, n=128, seed=seed, max_tokens=1, **fields)))
    assert drawn.keys() <= expected.keys()
    for text, share in expected.most_common(8):
        assert abs(drawn[text] - 1024 * share) <= 4 * (1024 * share * (1 - share)) ** 0.5


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.5, "presence_penalty": 1},
        {"logit_bias": {"70": 4.5, "300": 4}, "frequency_penalty": 1},
    ],
    ids=str,
)
def test_penalties_and_bias_change_the_logits_as_defined(api, engine, hello, fields):
    expected = greedy(engine, hello, 40, **fields)
    assert expected != greedy(engine, hello, 40)
    done = chat(api, temperature=0, max_tokens=40, ignore_eos=True, **fields)
    assert texts(done) == [engine.detokenize(expected)]


def test_logprobs_are_the_models_own(api, engine, hello):
    shaping = {"frequency_penalty": 1, "logit_bias": {"70": 5}}
    tokens = greedy(engine, hello, 12, **shaping)
    done = chat(api, temperature=0, max_tokens=12, logprobs=True, top_logprobs=20, **shaping)
    entries = done.choices[0].logprobs.content
    assert len(entries) == 12
    for at, entry in enumerate(entries):
        expected = log_softmax(engine.logits(hello + tokens[:at]))
        assert entry.logprob == pytest.approx(expected[tokens[at]], abs=1e-4)
        top = [other.logprob for other in entry.top_logprobs]
        assert top == pytest.approx(sorted(expected, reverse=True)[:20], abs=1e-4)
        assert entry.token == engine.detokenize([tokens[at]])
    whole = b"".join(bytes(entry.bytes) for entry in entries)
    assert whole.decode(errors="replace") == texts(done)[0]

    [hot] = (
        chat(api, temperature=2, top_k=1, max_tokens=1, logprobs=True).choices[0].logprobs.content
    )
    assert hot.logprob == pytest.approx(log_softmax(engine.logits(hello)).max(), abs=1e-4)
    assert hot.top_logprobs == [] and chat(api, max_tokens=1).choices[0].logprobs is None


@pytest.mark.parametrize(
    "fields",
    [{"n": 3}, {"n": 2, "logprobs": True, "top_logprobs": 2}, {"n": 8, "stop": ["e t", "a", "in"]}],
    ids=str,
)
def test_a_streamed_chat_is_the_whole_one_in_pieces(api, fields):
    request = {"model": "tiny", "messages": HELLO, "seed": 5, "max_tokens": 60, **fields}
    whole = api.chat.completions.create(**request)
    *chunks, last = api.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert {(c.id, c.object, c.usage) for c in chunks} == {(last.id, "chat.completion.chunk", None)}
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice.finish_reason]
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert entries == (choice.logprobs.content if choice.logprobs else [])


def test_a_stream_is_server_sent_events(url):
    response = call(url, CHAT, {"messages": HELLO, "stream": True, **GREEDY})
    assert response.getheader("Content-Type").startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert all(event["choices"] and not event.get("usage") for event in events(response.text))


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 40},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "p", "strict": True, "schema": SCHEMA}}


def test_json_matches_its_schema_or_is_empty(api):
    done = chat(api, n=16, seed=1, response_format=AS_SCHEMA)
    for text in texts(done):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts(done))) > 8 and {c.finish_reason for c in done.choices} == {"stop"}
    chunks = api.chat.completions.create(
        model="tiny", messages=HELLO, n=16, seed=1, response_format=AS_SCHEMA, stream=True
    )
    pieces = {
        c.index: c.delta.content for chunk in chunks for c in chunk.choices if c.delta.content
    }
    assert pieces == dict(enumerate(texts(done)))
    [cut] = chat(api, max_tokens=3, response_format=AS_SCHEMA).choices
    assert (cut.message.content, cut.finish_reason) == ("", "length")


def test_json_is_drawn_from_the_shaped_distribution(api):
    def answers(**fields):
        return set(texts(chat(api, n=8, seed=1, response_format=AS_SCHEMA, **fields)))

    likeliest = answers(temperature=0)
    assert answers(top_k=1) == answers(top_p=0) == answers(min_p=1) == likeliest != answers()


def test_json_mode_gives_objects(api):
    done = chat(api, n=32, seed=1, max_tokens=600, response_format={"type": "json_object"})
    assert "stop" in {choice.finish_reason for choice in done.choices}
    for choice, text in zip(done.choices, texts(done), strict=True):
        assert isinstance(json.loads(text), dict) if choice.finish_reason == "stop" else text == ""


def test_fields_that_change_nothing_are_accepted(api):
    harmless = {
        **{"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
        **{"safety_identifier": "s", "prompt_cache_key": "k", "parallel_tool_calls": True},
        **{"tool_choice": "none", "tools": [], "modalities": ["text"], "logprobs": False},
        **{"response_format": {"type": "text"}, "stop": None, "n": None, "audio": None},
    }
    assert texts(chat(api, **GREEDY, **harmless)) == texts(chat(api, **GREEDY))


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
PATTERN = {"name": "p", "schema": {"type": "string", "pattern": "a+"}}
REFUSED_BY_BOTH = [
    *({"n": n} for n in (0, 129, 1.5, "2")),
    *({"temperature": t} for t in (-0.1, 2.1, "hot")),
    *({"logit_bias": bias} for bias in ({"512": 1}, {"-1": 1}, {"a": 1}, {"5": 101}, [1])),
    *({"stop": stop} for stop in (list("abcdefghijklmnopq"), [1], 1)),
    *({"top_p": 1.1}, {"top_k": -2}, {"min_p": 1.1}, {"max_tokens": -1}, {"seed": 2**64}),
    *({"presence_penalty": 2.1}, {"frequency_penalty": -2.1}, {"stream": "yes"}, {"colour": 1}),
    {"repetition_penalty": 1.1},
    {"response_format": {"type": "xml"}},
]
REFUSED_BY_CHAT = [
    {"tools": [{"type": "function", "function": {"name": "f"}}]},
    *({"tool_choice": "required"}, {"functions": [{"name": "f"}]}, {"store": True}),
    *({"modalities": ["audio"]}, {"reasoning_effort": "low"}, {"prediction": {"content": "a"}}),
    *({"top_logprobs": 21, "logprobs": True}, {"messages": []}, {"messages": None}),
    *(
        {name: value, "response_format": AS_SCHEMA}
        for name, value in {"stop": "a", "logprobs": True, "ignore_eos": True}.items()
    ),
]
REFUSED_BY_COMPLETIONS = [
    *({"suffix": "a"}, {"best_of": 2}, {"logprobs": 21}, {"echo": True, "logprobs": 1}),
    *({"prompt": prompt} for prompt in (None, [], [512], [-1], ["a", 1], [[]], 1)),
]


@pytest.mark.parametrize(
    ("path", "valid", "cases"),
    [
        (CHAT, {"messages": HELLO}, REFUSED_BY_BOTH + REFUSED_BY_CHAT),
        (COMPLETE, {"prompt": "a"}, REFUSED_BY_BOTH + REFUSED_BY_COMPLETIONS),
        (
            "/v1/embeddings",
            {"input": "a"},
            [{"input": given} for given in ([1, 2], [[1]], [], ["a"] * 2049, None)]
            + [{"dimensions": 3}, {"encoding_format": "int8"}, {"colour": 1}],
        ),
    ],
    ids=["chat", "completions", "embeddings"],
)
def test_what_cannot_be_honoured_is_refused_by_name(url, path, valid, cases):
    answer(url, path, valid)
    unnamed = []
    for fields in cases:
        name, error = next(iter(fields)), refusal(url, path, valid | fields)
        if name not in error["message"] or not (error["param"] or "").startswith(name):
            unnamed.append((name, error))
    assert unnamed == []


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": [HELLO[0] | {"name": "Ann"}]}, "name"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_calls"),
        ({"response_format": {"type": "json_schema", "json_schema": PATTERN}}, "pattern"),
        ({"stream": True, "stream_options": {"colour": True}}, "colour"),
    ],
)
def test_so_is_what_lies_deeper(api, fields, name):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(api, **fields)
    assert name in raised.value.body["message"] and raised.value.type == "invalid_request_error"


def test_completions_take_texts_or_tokens(api, engine):
    prompts = ["Once upon", "A <|im_end|> b"]
    tokens = [engine.tokenize(prompt) for prompt in prompts]
    expected = [engine.detokenize(greedy(engine, each, 16)) for each in tokens]

    def complete(prompt, **fields):
        return api.completions.create(model="tiny", prompt=prompt, temperature=0, **fields)

    assert texts(complete(prompts[0])) == texts(complete(tokens[0])) == expected[:1]
    assert texts(complete(tokens)) == expected
    done = complete(prompts, n=2, best_of=2, echo=True)
    assert texts(done) == [p + e for p, e in zip(prompts, expected, strict=True) for _ in range(2)]
    assert (done.object, done.usage.completion_tokens) == ("text_completion", 64)
    assert done.usage.prompt_tokens == sum(map(len, tokens))
    streamed = [""] * 4
    for chunk in complete(prompts, n=2, echo=True, stream=True):
        for choice in chunk.choices:
            streamed[choice.index] += choice.text
    assert streamed == texts(done)
    assert len(complete(["a"] * 16, n=128, max_tokens=1).choices) == 2048
    with pytest.raises(openai.BadRequestError, match=r"2,?048"):
        complete(["a"] * 17, n=128, max_tokens=1)


def test_a_text_gets_the_start_token_and_tokens_do_not():
    folder = ROOT / "tests/fixtures/models/llama3"
    with spanwise.Engine(model=folder) as engine, serve(folder) as server:
        tokens = engine.chat_prompt(HELLO)[1][:1] + engine.tokenize("Once")
        for prompt in ("Once", tokens):
            done = answer(server.url, COMPLETE, {"prompt": prompt, "ignore_eos": True, **GREEDY})
            assert done["usage"]["prompt_tokens"] == len(tokens)
            assert done["choices"][0]["text"] == engine.detokenize(greedy(engine, tokens, 8))


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_a_chat_has_pythons_start_token_and_closed_thinking_block(family):
    folder = ROOT / "tests/fixtures/models" / family
    with spanwise.Engine(model=folder) as engine, serve(folder) as server:
        tokens = engine.chat_prompt(HELLO)[1]
        done = answer(server.url, CHAT, {"messages": HELLO, "ignore_eos": True, **GREEDY})
        assert done["choices"][0]["message"]["content"] == engine.detokenize(
            greedy(engine, tokens, 8)
        )
        typed = answer(server.url, CHAT, {"messages": HELLO, "response_format": AS_SCHEMA})
        assert done["usage"]["prompt_tokens"] == typed["usage"]["prompt_tokens"] == len(tokens)


def test_an_answer_that_is_cut_inside_a_character_is_valid(url, engine):
    """`call` decodes strictly."""
    lead = engine.tokenize("\U0010ffff")[0]
    body = {"prompt": "a", "max_tokens": 1, "logit_bias": {lead: 100}, "logprobs": 1}
    assert answer(url, COMPLETE, body)["choices"][0]["text"] == "\ufffd"
    chunks = events(call(url, COMPLETE, body | {"stream": True}).text)
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == "\ufffd"


def test_a_completions_logprobs(api, engine):
    prompt = engine.tokenize("Once upon")
    tokens = greedy(engine, prompt, 8)
    done = api.completions.create(model="tiny", prompt=prompt, logprobs=3, **GREEDY)
    found = done.choices[0].logprobs
    expected = [log_softmax(engine.logits(prompt + tokens[:at])).max() for at in range(8)]
    assert found.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert [max(top.values()) for top in found.top_logprobs] == found.token_logprobs
    assert [len(top) for top in found.top_logprobs] == [3] * 8
    assert len(found.tokens) == len(found.text_offset) == 8
    assert found.text_offset == sorted(found.text_offset) and found.text_offset[-1] > 0


def test_embeddings_are_the_engines(api, engine):
    expected = engine.embed(FACTS)
    for style in ({}, {"encoding_format": "float"}, {"dimensions": len(expected[0]), "user": "u"}):
        done = api.embeddings.create(model="bert", input=FACTS, **style)
        assert [item.index for item in done.data] == [0, 1, 2]
        np.testing.assert_allclose([item.embedding for item in done.data], expected, atol=1e-6)
        assert done.model == "bert" and done.usage.total_tokens == done.usage.prompt_tokens > 9


def test_a_long_text_is_embedded_as_in_sql(api):
    text = " ".join(fact for fact in FACTS for _ in range(200))
    with spanwise.connect(embedding_model=ROOT / "tests/fixtures/models/bert") as con:
        [(expected,)] = con.execute("SELECT AI.EMBED(?)", [text]).fetchall()
    [item] = api.embeddings.create(model="bert", input=text).data
    assert item.embedding == pytest.approx(expected, abs=1e-6)


def test_models_are_listed_and_chosen_by_name(api, url):
    assert [model.id for model in api.models.list()][:2] == ["tiny", "other"]
    assert api.models.retrieve("other").id == "other"
    assert answer(url, CHAT, {"messages": HELLO, **GREEDY})["model"] == "tiny"
    with spanwise.Engine(model=OTHER_TINY) as other:
        expected = other.run(spanwise.g(spanwise.user("Hello"), **GREEDY)).text
    assert texts(chat(api, model="other", **GREEDY)) == [expected] != texts(chat(api, **GREEDY))
    for ask in (
        lambda: api.models.retrieve("third"),
        lambda: chat(api, model="third"),
        lambda: api.completions.create(model="third", prompt="a"),
        lambda: api.embeddings.create(model="third", input="a"),
    ):
        with pytest.raises(openai.NotFoundError, match="third") as raised:
            ask()
        assert raised.value.code == "model_not_found"
