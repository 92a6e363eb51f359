"""The benchmarks' own arithmetic and plumbing. No test here looks at a time."""

import math

import pytest

from doors import OTHER_TINY, SMOL, TINY, cli, failure
from spanwise import _core
from spanwise.bench import passages, tasks
from spanwise.bench.setup import Setup


def engine(**settings):
    return Setup({"model": TINY}, None, None, 1).engine(**settings)


def test_a_load_computes_every_token_that_it_is_timed_for():
    stats = _core.run_load(engine(), 3, 40, 5, 1)
    assert (stats["fresh_tokens"], stats["generated_tokens"]) == (3 * 40, 3 * 5)


def test_the_divergence_is_that_of_the_logits():
    def log_softmax(logits):
        total = math.log(sum(map(math.exp, logits)))
        return [logit - total for logit in logits]

    exact, rounded, tokens = engine(precision="f32"), engine(), [5, 9, 200, 7]
    p, q = (log_softmax(e.logits(tokens[:3])) for e in (exact, rounded))
    expected = sum(math.exp(a) * (a - b) for a, b in zip(p, q, strict=True))
    assert expected > 0
    assert _core.mean_divergence(exact, rounded, tokens) == pytest.approx(expected)


def test_accuracy_and_auc():
    scores, answers = [0.9, 0.4, 0.4, 0.1], [True, True, False, False]
    assert tasks.accuracy(scores, answers, 0.5) == 0.75
    assert tasks.auc(scores, answers) == 0.875


def test_held_out_rows_are_other_rows():
    task = tasks.Task("t", "{0}", lambda _: (((f"y{i}",), (f"n{i}",)) for i in range(99)))
    tuned, held_out = (task.rows(None, 10, held_out=h) for h in (False, True))
    assert len(tuned) == len(held_out) == 10
    assert not set(tuned) & set(held_out)


@pytest.mark.parametrize(
    ("name", "rows"), [("decode", 2), ("start", 3), ("limit", 1), ("filter", 1)]
)
def test_a_table_without_the_peer(name, rows, tmp_path):
    (tmp_path / "imdb").mkdir()
    (tmp_path / "imdb/reviews.csv").write_text("id,review\n1,A fine film.\n2,Dull.\n")
    options = ["--data", tmp_path, "--peer", tmp_path, "--scale", "0.1"]
    done = cli("bench", name, "--model", SMOL, *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n| SmolLM2-135M |") == rows
    assert "--build-peer" in done.stderr


def test_tables_and_plots_are_written(tmp_path):
    files = {
        "imdb/reviews.csv": "review\nA fine film.",
        "bc5cdr/documents.csv": "id,title,abstract\n1,Pears,They ripen.",
        "bc5cdr/terms.csv": "term\nrash\nfever",
        "bc5cdr/pairs.csv": "chemicals\nsalt",
        "abt_buy/abt.csv": "name,description\nLamp,A red one",
        "abt_buy/buy.csv": "name\nRed lamp",
        "tau_airline/transcripts.jsonl": '{"id": 1, "messages": [{"role": "a", "content": "b"}]}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    out = tmp_path / "out"
    options = ["--data", tmp_path, "--no-peer", "--set", "kv_memory=10MB", "-o", out]
    done = cli("bench", "suite", "anchor", "--model", TINY, *options)
    assert done.returncode == 0, done.stderr
    for name, count in (("suite", 7), ("anchor", 1)):
        heading, machine, table = (out / f"{name}.md").read_text().split("\n\n")
        assert f"{heading}\n\n{table}" in done.stdout and machine.endswith(" cores.")
        assert table.count("\n| llama |") == count
    assert "Product match" in (out / "suite.svg").read_text()


def test_bad_arguments():
    assert "prefill" in failure("bench", "nothing", "--no-peer")
    assert "--scale" in failure("bench", "--model", OTHER_TINY, "--scale", "0")


def test_marks_and_their_intervals():
    question = passages.Question("Who?", ["the Bernard Hill", "no"])
    assert question.is_answered_by("It was bernard hill.")
    assert not question.is_answered_by("Nobody, not Bernard")
    assert passages.share([True] * 81 + [False] * 182) == "0.31 (0.26 to 0.37)"
    assert (
        passages.difference([True, True, False, True], [True, False, False, False])
        == "+0.50 ± 0.57"
    )
