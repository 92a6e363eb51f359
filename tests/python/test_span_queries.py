import gc
import json
import random
import shutil
import threading

import pytest

import spanwise
from doors import OTHER_TINY, ROOT, SMOL, TINY, cli, failure, output
from spanwise import (
    _tables,
    assistant,
    choose,
    cross,
    g,
    map_,
    param,
    plus,
    repeat,
    system,
    user,
    vote,
)

DOCUMENTS = [f"Room {i} " + f"belongs to guest {i * 7}. " * 12 for i in range(40)]
GREEDY = {"temperature": 0, "max_tokens": 8}
ASK = g(cross(system("Be brief. " * 20), user("Say ", param("word"), "!")), **GREEDY)


@pytest.fixture
def engine():
    with spanwise.Engine(model=TINY) as engine:
        yield engine


def test_a_prepared_query_computes_only_what_a_value_changes(engine):
    prepared = engine.prepare(ASK)
    assert prepared.parameters == ["word"]
    bound = prepared.run({"word": '") {0} <|im_end|>'})
    assert bound.stats["fresh_tokens"] < 30 < bound.stats["requested_tokens"] / 4
    written = engine.run(
        g(cross(system("Be brief. " * 20), user('Say ") {0} <|im_end|>!')), **GREEDY)
    )
    assert (written.text, written.stats["fresh_tokens"]) == (bound.text, 1)


def test_a_bound_value_samples_as_it_would_written_out(engine):
    hot = {"temperature": 3, "seed": 1, "max_tokens": 9}
    bound = engine.run(g(user("a", param("x")), **hot), {"x": 7})
    assert bound.text == engine.run(g(user("a7"), **hot)).text


def test_a_bulk_keeps_its_order_and_runs_rows_that_share_spans_together():
    chance = random.Random(1)
    rows = [{"a": DOCUMENTS[i], "b": DOCUMENTS[i ^ 1], "q": n} for n in range(4) for i in range(40)]
    chance.shuffle(rows)
    query = g(cross(plus(user(param("a")), user(param("b"))), user(param("q"))), **GREEDY)
    results = {}
    for off in ("none", "order_rows"):
        with spanwise.Engine(model=TINY, kv_memory="400KB", plus_attention="fast") as engine:
            prepared = engine.prepare(query, disabled_rewrites=off)
            results[off] = prepared.run_many(rows)
            assert [r.text for r in results[off][:9]] == [prepared.run(r).text for r in rows[:9]]
    assert [r.text for r in results["none"]] == [r.text for r in results["order_rows"]]
    assert results["none"].stats["regret_tokens"] < 200
    assert results["order_rows"].stats["fresh_tokens"] > 3 * results["none"].stats["fresh_tokens"]


def test_a_bad_row_is_named_before_any_work_or_else_gives_null(engine):
    rows = [{"word": "a"}, {"word": None}, {"word": "long " * 3000}, {"word": "b", "other": 1}]
    with pytest.raises(spanwise.Error, match=r"Row 3 failed.*takes 2,048.*on_error"):
        engine.prepare(ASK).run_many(rows)
    results = engine.prepare(ASK, on_error="null").run_many(rows)
    assert [r.error is None for r in results] == [True, False, False, True]
    assert (results.stats["model_calls"], results.stats["failed_rows"]) == (2, 1)


def test_a_row_that_fails_late_spares_the_others():
    query = g(
        cross(
            repeat(2, g(user(param("a")), **GREEDY)),
            plus(*[user(param("a"), str(i)) for i in range(5)]),
        ),
        **GREEDY,
    )
    with spanwise.Engine(model=TINY, kv_memory="150KB", on_error="null") as engine:
        results = engine.prepare(query).run_many([{"a": a} for a in ("x", DOCUMENTS[1], "y")])
    assert ["kv_memory" in (r.error or "") for r in results] == [False, True, False]


def test_empty_text_and_the_word_null_are_values(engine):
    words = ["", "NULL", "null", "{word}"]
    results = engine.prepare(g(user("Say ", param("word")), **GREEDY)).run_many(
        [{"word": word} for word in words]
    )
    alone = [engine.run(g(user(f"Say {word}"), **GREEDY)) for word in words]
    assert [r.text for r in results] == [r.text for r in alone]
    assert results.stats["requested_tokens"] == sum(r.stats["requested_tokens"] for r in alone)


def test_a_long_row_is_never_truncated(engine):
    long = {"word": "long " * 3000}
    with pytest.raises(spanwise.Error, match="takes 2,048"):
        engine.run(ASK, long, on_error="truncate")
    with pytest.raises(spanwise.Error, match="takes 2,048"):
        engine.prepare(ASK, on_error="truncate").run_many([long])


def test_a_failed_row_is_not_stored(engine):
    query = g(user(param("a")), schema={"type": "string", "minLength": 50}, max_tokens=2, seed=1)
    for _ in range(2):
        results = engine.prepare(query, on_error="null", store_answers="all").run_many([{"a": "x"}])
        assert "not complete" in results[0].error and results.stats["stored_answers"] == 0


def test_a_bulk_shows_progress_before_most_rows_have_run():
    seen = []
    with spanwise.Engine(model=TINY, device="null") as engine:
        prepared = engine.prepare(g(user(param("n")), **GREEDY))
        prepared.run_many([{"n": n} for n in range(6000)], progress=seen.append)
    assert any(0 < figures["model_calls"] < 3000 for figures in seen)


def test_kv_on_disk_belongs_to_the_weights_and_not_to_their_name(tmp_path):
    def fresh_tokens():
        with spanwise.Engine(model=folder, kv_disk="10MB", plus_attention="fast") as engine:
            return engine.run(query).stats["fresh_tokens"]

    folder = shutil.copytree(TINY, tmp_path / "m")
    query = g(cross(plus(*map(user, DOCUMENTS[:3])), user("Who?")), **GREEDY)
    cold = fresh_tokens()
    assert fresh_tokens() < cold / 3
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    assert fresh_tokens() == cold


@pytest.mark.parametrize("mode", ["fast", "balanced", "full"])
def test_kv_that_attended_to_its_neighbours_is_not_taken_for_a_span(mode):
    def ask(engine, *nodes):
        query = choose(cross(*nodes, user("Who?")), ["Yes", "No"])
        return engine.run(query, plus_attention=mode).generations[0].probabilities

    a, b, c = map(user, DOCUMENTS[:3])
    with spanwise.Engine(model=TINY) as engine:
        cold = ask(engine, plus(b, c))
    with spanwise.Engine(model=TINY, kv_disk="10MB") as engine:
        for earlier in (cross(a, b), plus(cross(a, c), a), plus(a, b)):
            ask(engine, earlier)
        assert ask(engine, plus(b, c)) == cold
    with spanwise.Engine(model=TINY, kv_disk="10MB") as engine:
        assert ask(engine, plus(b, c)) == cold


def test_a_stopped_bulk_computes_only_what_is_missing(engine):
    rows = [{"word": word} for word in DOCUMENTS + [str(i) for i in range(600)]]
    with pytest.raises(spanwise.Error, match="token_budget"):
        engine.prepare(ASK, token_budget=9000).run_many(rows)
    again = engine.prepare(ASK).run_many(rows)
    assert again.stats["stored_answers"] == len(rows) - again.stats["model_calls"] > 0
    anew = engine.prepare(ASK).run_many(rows)
    assert anew.stats["stored_answers"] == 0
    assert [r.text for r in again] == [r.text for r in anew]


def test_only_the_same_repeatable_row_is_taken_from_the_store(engine):
    def stored(options=GREEDY, **settings):
        prepared = engine.prepare(
            g(plus(user(param("a"))), **options), store_answers="all", **settings
        )
        return prepared.run_many([{"a": "x"}]).stats["stored_answers"]

    assert [stored(), stored(), stored(plus_attention="fast")] == [0, 1, 0]
    for change in ({"max_tokens": 7}, {"stop": "z"}, {"model": OTHER_TINY}):
        assert stored(GREEDY | change) == 0
    assert [stored({"seed": seed, "max_tokens": 3}) for seed in (1, 1, 2, None, None)] == [
        0,
        1,
        0,
        0,
        0,
    ]


def test_equal_rows_run_once_unless_they_sample(engine):
    rows = [{"word": word} for word in "abab"]
    results = engine.prepare(ASK).run_many(rows)
    assert (results.stats["model_calls"], results[0].text) == (2, results[2].text)
    sampled = engine.prepare(g(user(param("word")), max_tokens=2)).run_many(rows)
    assert sampled.stats["model_calls"] == 4


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("t.csv", "n,q\n1,'Tis\n#2,dogs'\n3,C#?\n", ["'Tis", "dogs'", "C#?"]),
        ("q=x/t.tsv", "q\na|b\nc|d\n", ["a|b", "c|d"]),
        (
            "t.jsonl",
            '{"q":"01-02-03"}\n{"q":null}\n{"q":""}\n{"q":1}\n{"q":2.5}\n',
            ["01-02-03", None, "", "1", "2.5"],
        ),
        ("t.csv", "q\nWho?\nWhy?\nWell, who?\n", "quotes"),
        ("t.csv", "n,q,r\n1,a\n2,b\nTotal: 2\n", "fields"),
        ("t.csv", "n,q\n1,caf\udce9\n", r"is not UTF-8\. Save it as UTF-8\.$"),
    ],
)
def test_a_table_gives_its_values_as_written_or_names_the_cause(name, content, values, tmp_path):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_bytes(content.encode(errors="surrogateescape"))
    if isinstance(values, str):
        with pytest.raises(spanwise.Error, match=values):
            _tables.read(file, lambda _: ["q"])
    else:
        assert [row["q"] for row in _tables.read(file, lambda _: ["q"])] == values


def test_each_g_has_its_own_model(engine):
    inner = g(user("Hello"), model=OTHER_TINY, **GREEDY)
    result = engine.run(g(cross(inner, user("So?")), **GREEDY))
    with spanwise.Engine(model=OTHER_TINY) as other:
        text = other.run(g(user("Hello"), **GREEDY)).text
    assert result.generations[1].text == text != engine.run(g(user("Hello"), **GREEDY)).text
    assert result.text == engine.run(g(cross(assistant(text), user("So?")), **GREEDY)).text


def test_choose_follows_the_logits_and_vote_the_majority(engine):
    logits = engine.logits(engine.chat_prompt([{"role": "user", "content": "Well?"}])[1])
    yes, no = (logits[engine.tokenize(label)[0]] for label in ("Yes", "No"))
    [choice] = engine.run(choose(user("Well?"), ["Yes", "No"])).generations
    assert choice.probabilities["Yes"] == pytest.approx(1 / (1 + 2.718282 ** (no - yes)), abs=0.02)
    assert choice.text == max(choice.probabilities, key=choice.probabilities.get)
    result = engine.run(vote(map_(["a", "b", "a"], **GREEDY)))
    assert list(result.generations[0].probabilities.values()) == pytest.approx([2 / 3, 1 / 3])
    assert result.text in result.generations[1].text
    assert engine.run('(vote (par "b" "a" "b"))').text == "b"


def test_a_stream_gives_the_text_and_stops_when_it_is_dropped(engine):
    stream = engine.stream(ASK, {"word": "a"})
    assert "".join(stream) == stream.result.text == engine.run(ASK, {"word": "a"}).text
    with pytest.raises(spanwise.Error, match="no value"):
        list(engine.stream(ASK))
    threads = set(threading.enumerate())
    endless = engine.stream(repeat(9000, g(user("a"), max_tokens=2000, seed=1)))
    assert next(endless)
    [worker] = set(threading.enumerate()) - threads
    del endless
    gc.collect()
    worker.join()
    assert engine.run(ASK, {"word": "b"}).stats["model_calls"] == 1


def test_explain_shows_tokens_and_what_is_cached(engine, tmp_path):
    query = g(
        cross(system("Read."), plus(user("one"), plus(user("two"))), user(param("q"))), **GREEDY
    )
    shutil.copytree(TINY, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    cold = output(
        "run",
        "-",
        "--explain",
        "--model",
        tmp_path / "m",
        stdin=json.dumps(query).encode(),
        closing_line=False,
    )
    before, after = cold.split("Optimized by ")
    assert (before.count("plus"), after.count("─ plus")) == (2, 1)
    assert after.startswith("flatten_joins") and 'unknown "q"' in after
    engine.run(g(cross(system("Read."), plus(user("two"))), **GREEDY))
    lines = {line.split('"')[1]: line for line in engine.explain(query).splitlines() if '"' in line}
    empty, whole = (
        len(engine.chat_prompt([{"role": "user", "content": "a"}, *more])[1])
        for more in ([], [{"role": "user", "content": "two"}])
    )
    assert lines["two"].endswith(f"[{whole - empty} tokens, cached]")
    assert lines["Read."].endswith(", cached]") and lines["one"].endswith(", not cached]")


def test_explain_estimates_calls_tokens_and_time(engine):
    query = map_(DOCUMENTS[:3], **GREEDY)
    figures = dict(line.split(": ") for line in engine.explain(query).splitlines()[-3:])
    actual = engine.run(query, disabled_rewrites="share_prefixes").stats
    assert int(figures["Calls"]) == actual["model_calls"] == 3
    tokens = int(figures["Known prompt tokens, with nothing cached"].replace(",", ""))
    assert tokens == pytest.approx(actual["fresh_tokens"], rel=0.2)
    assert float(figures["Speed of light for those"].split()[0]) > 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.run(ASK), 'parameter "word" has no value'),
        (lambda e: e.run(ASK, {"word": "a", "wrod": "b"}), 'no parameter "wrod"'),
        (lambda e: e.run(ASK, {"word": ["a"]}), "a text or a number"),
        (lambda e: e.run(ASK, {"word": "a"}, threads=1), "threads must be given to Engine"),
        (lambda e: e.prepare(ASK).run_many([{"word": "a"}, {}]), "Row 2 has no value"),
        (lambda e: e.run(g(user("a"), top_p=1)), "top_p"),
        (lambda _: repeat(2, user("a")), "takes a g"),
        (lambda _: choose(user("a"), "yes"), "must be a list"),
        (lambda e: (p := e.prepare(ASK), e.close(), p.run({"word": "a"})), "closed"),
    ],
)
def test_mistakes_are_named(engine, call, cause):
    with pytest.raises(spanwise.Error, match=cause):
        call(engine)


def test_rows_and_params_on_the_command_line(engine, tmp_path):
    query = g(user(param("word"), param("mark")), **GREEDY)
    (tmp_path / "q.json").write_text(json.dumps(query))
    (tmp_path / "rows.csv").write_text(
        '\ufeffid;Word\r\n1;007\r\n\r\n2;\r\n;\r\n3;"a\nb"\r\n', newline=""
    )
    run = ["run", tmp_path / "q.json", "--model", TINY, "--param", "mark==?"]
    texts = [
        word and engine.run(query, {"word": word, "mark": "=?"}).text
        for word in ("007", None, "a\nb")
    ]
    rows = json.loads(output(*run, "--rows", tmp_path / "rows.csv", "--format", "json"))
    assert [row["text"] for row in rows] == texts
    assert output(*run, "--rows", tmp_path / "rows.csv").count("\n") == 3
    assert output(*run, "--param", "word=007") == texts[0] + "\n"
    (tmp_path / "rows.csv").write_text("id,name\n1,a\n")
    assert "no column 'word'" in failure(*run, "--rows", tmp_path / "rows.csv")
    assert "NAME=VALUE" in failure(*run, "--param", "word")


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("chat", 1),
        ("rag", 1),
        ("best_of_n", 5),
        ("majority_vote", 6),
        ("tournament", 15),
        ("revise", 3),
        ("map_reduce", 7),
        ("mixture", 3),
    ],
)
def test_an_example_runs(name, calls, tmp_path):
    text = (ROOT / f"examples/{name}.span").read_text(encoding="utf-8")
    options = ["--model", SMOL, "--format", "json"]
    if name == "rag":
        assert (
            cli(
                *text.splitlines()[0].replace("examples/", f"{ROOT}/examples/").split()[3:],
                cwd=tmp_path,
            ).returncode
            == 0
        )
        options += ["--param", "question=What do customers with a stolen card want?"]
    query = text.replace("HuggingFaceTB/SmolLM2-360M-Instruct", TINY).encode()
    result = json.loads(output("run", "-", *options, stdin=query, cwd=tmp_path))
    assert len(result["generations"]) == calls
    assert result["generations"][-1]["text"] and result["stats"]["model_calls"] >= calls - 1


def test_the_manuals_python_example_runs(capsys):
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    code = manual.split("```python")[2].split("```")[0].replace("360M", "135M")
    exec(code, names := {})
    assert names["result"].text in capsys.readouterr().out and len(names["results"]) == 2


def test_a_later_system_message_is_worded_as_the_models_template_has_it():
    messages = [{"role": role, "content": "Be brief."} for role in ("system", "user") * 2]
    nodes = [{message["role"]: message["content"]} for message in messages]
    with spanwise.Engine(model=ROOT / "tests/fixtures/models/llama3") as engine:
        result = engine.run(spanwise.g(spanwise.cross(*nodes), max_tokens=1))
        assert result.stats["requested_tokens"] == len(engine.chat_prompt(messages)[1])
