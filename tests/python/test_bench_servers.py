"""The benchmarks of the server, on a tiny model. No test here looks at a time."""

import json
import os
import random
import re
from pathlib import Path

import pytest

from doors import ROOT, TINY, cli
from spanwise import _core

BERT = ROOT / "tests/fixtures/models/bert"


@pytest.fixture
def data(tmp_path):
    chance = random.Random(1)

    def text(words):
        return " ".join(chance.choices(["red", "ship", "sees", "old", "river", "cat"], k=words))

    passages = [{"id": str(i), "title": str(i), "text": text(20)} for i in range(256)]
    questions = [{"question": text(6), "gold_passage_ids": [str(i % 256)]} for i in range(300)]
    files = {
        "imdb/reviews.csv": ["id,review", *(f"{i},{text(200)}" for i in range(32))],
        "bc5cdr/documents.csv": ["id,abstract", *(f"{i},{text(200)}" for i in range(6))],
        "bc5cdr/terms.csv": ["id,term", *(f"{i},{text(4)}" for i in range(40))],
        "nq_open/passages.jsonl": map(json.dumps, passages),
        "nq_open/questions.jsonl": map(json.dumps, questions),
    }
    for name, lines in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines))
    return tmp_path


def table(name, *options):
    done = cli("bench", name, "--model", TINY, "--no-peer", *options)
    assert done.returncode == 0, done.stderr
    head, *rows = (line[2:-2].split(" | ") for line in re.findall(r"(?m)^\| .*", done.stdout))
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_chats(data):
    at_once, *first_tokens, job, question, passage = table(
        "chats", "--data", data, "--scale", "0.3", "--set", f"embedding_model={BERT}"
    )
    assert all("beside embeddings" in row["Measure"] for row in (question, passage))
    assert at_once["Notes"].endswith("64 out; llama.cpp not run")
    assert len(first_tokens) == 2
    assert job["Notes"] == "regret 0 tokens, and 0 alone"


def test_scale_out(data):
    rows = table("scale_out", "--data", data, "--scale", "0.3")
    counts = [int(re.match(r"the same (\d+)", row["Notes"])[1]) for row in rows[:6]]
    assert counts[::2] == counts[1::2]
    assert counts[4] == 16 + 4 + 1
    assert len(rows) == 10
    assert all(0 < float(row["Baseline"]) < float(row["Result"]) < 1 for row in rows[6:8])


def test_soak():
    last = table("soak", "--scale", "0.005")[-1]
    assert "0" not in (last["Answered"], last["Dropped"])
    assert {last[name] for name in ("5xx", "Other faults", "Calls in hand", "Held pages")} == {"0"}


def test_a_server_that_ends_badly_fails_the_soak(tmp_path):
    program = tmp_path / "server"
    program.write_text(f"""#!/bin/sh
        '{Path(_core.__file__).with_name("spanwise-server")}' "$@" &
        trap 'kill $!; wait; echo A race. >&2; exit 66' TERM
        wait""")
    program.chmod(0o700)
    environment = os.environ | {"SPANWISE_SERVER": str(program)}
    done = cli("bench", "soak", "--model", TINY, "--no-peer", "--scale", "0.001", env=environment)
    assert done.returncode == 1
    assert done.stderr.endswith("A race.\nError: The server ended with status 66.\n")
