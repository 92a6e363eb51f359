"""Queries on a Ray cluster of this machine, against the same in one process."""

import os
import re
import signal
import subprocess
import sys
import time

import duckdb
import pandas
import pyarrow
import pytest
import ray

import spanwise
import spanwise.ray
from doors import ROOT, TINY, cli, stats
from spanwise import Error, g, param, user
from spanwise.bench.cluster import live_workers, local_cluster

SETTINGS = {"model": TINY, "store_answers": "none"}
SCORES = "SELECT id, AI.SCORE(PROMPT('Good? {0}', review)) AS score FROM reviews"
# Twelve long documents, each in every file.
REVIEWS = """SELECT range AS id, 'a title' AS title,
    if(range = 7, NULL, repeat(md5((range % 12)::VARCHAR), 4)) AS review FROM range({}, {})"""


def test_the_benchmark():
    """It has a cluster of its own, and fails unless its three runs give the same rows."""
    done = cli("bench", "ray", "--no-peer", "--model", TINY, "--scale", "0.1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| 10, the same |") == 3
    assert "raylet" not in done.stdout


def test_importing_without_ray():
    code = "import sys; sys.modules['ray'] = None; import spanwise.cli, spanwise.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'spanwise[ray]'" in done.stderr.splitlines()[-1]


def test_no_cluster_is_started_unasked(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(Error, match=r"ray\.init"):
        spanwise.ray.sql(SCORES, {"reviews": "reviews"})


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2):
        yield


@pytest.fixture
def reviews(cluster, tmp_path):
    (tmp_path / "reviews").mkdir()
    with duckdb.connect() as con:
        for first in (0, 12, 24):
            rows = con.sql(REVIEWS.format(first, first + 12))
            rows.write_parquet(f"{tmp_path}/reviews/{first:02}.parquet")
    return tmp_path / "reviews"


def local(query, **tables):
    """The names, types and rows, and the figures."""
    with spanwise.connect(**SETTINGS) as con:
        con.execute(f"CREATE TABLE reviews AS {REVIEWS.format(0, 36)}")
        for name, table in tables.items():
            con.register(name, table)
        return described(con.sql(query)), stats(con)


def described(rows):
    return rows.columns, rows.types, rows.fetchall()


def test_files_give_the_same_rows_and_no_document_is_read_twice(reviews):
    seen = []
    result = spanwise.ray.sql(
        SCORES, {"reviews": reviews}, workers=2, partitions=4, progress=seen.append, **SETTINGS
    )
    rows, figures = local(SCORES)
    assert described(result.rows) == rows
    assert result.stats.keys() == figures.keys()
    assert [each["model_calls"] for each in seen] == [3, 6, 9, 12]
    assert result.stats["requested_tokens"] == figures["requested_tokens"]
    # The second worker computes the opening that all prompts share, which is less than a document.
    assert 0 <= result.stats["fresh_tokens"] - figures["fresh_tokens"] < 64
    exported = result.to_dataset().take_all()
    assert sorted((row["id"], row["score"]) for row in exported) == rows[2]


def test_a_dataset_joined_to_a_frame_and_finished(reviews):
    order = pandas.CategoricalDtype(["war", "cats"], ordered=True)
    topics = pandas.DataFrame({"topic": pandas.Series(["cats", "war", None], dtype=order)})
    query = """SELECT topic, count(*), max(AI.SCORE(PROMPT('Is {0} about {1}?', review, topic))),
                   AI.AGG(title, 'Sum up.', max_tokens => 2)
               FROM reviews, topics GROUP BY topic ORDER BY topic"""
    # In its last block, the column has no type.
    whole = duckdb.sql(REVIEWS.format(0, 36)).to_arrow_table()
    nulls = pyarrow.table({"id": [7], "title": ["a title"], "review": [None]})
    dataset = ray.data.from_arrow([whole[:7], whole[:0], whole[8:], nulls])
    result = spanwise.ray.sql(query, {"reviews": dataset, "topics": topics}, workers=2, **SETTINGS)
    rows, figures = local(query, topics=topics)
    assert described(result.rows) == rows
    assert result.stats["model_calls"] == figures["model_calls"] > 24
    assert result.to_dataset().count() == 3


def test_a_killed_worker_loses_no_row_and_repeats_none(reviews):
    restarts = []

    def progress(_):
        if not restarts:
            os.kill(live_workers()[0][0], signal.SIGKILL)
        restarts.append(sum(count for _, count in live_workers()))

    result = spanwise.ray.sql(SCORES, {"reviews": reviews}, progress=progress, **SETTINGS)
    assert (restarts[0], restarts[-1]) == (0, 1)
    assert described(result.rows) == local(SCORES)[0]
    assert result.stats["model_calls"] == 12


def test_a_span_query(reviews):
    query = g(user("Sum up: ", param("Review")), seed=3, max_tokens=4)
    inputs = local("FROM reviews")[0][2]
    with spanwise.Engine(**SETTINGS) as engine:
        expected = engine.prepare(query).run_many({"Review": row[2]} for row in inputs)
    result = spanwise.ray.run_many(query, reviews, workers=2, **SETTINGS)
    assert result.rows.columns == ["id", "title", "review", "answer", "answer_error"]
    assert result.rows.fetchall() == [
        (*row, None if each.error else each.text, each.error)
        for row, each in zip(inputs, expected, strict=True)
    ]
    assert result.rows.fetchall()[7][3] is None
    assert result.stats["model_calls"] == expected.stats["model_calls"] == 12


def test_names_and_paths_stay_text(cluster, tmp_path):
    odd = """it's a "b"; -- [c]* ?"""
    name = '"{}"'.format(odd.replace('"', '""'))
    (tmp_path / odd).mkdir()
    pandas.DataFrame({odd: ["x", "y"], "rowid": [2, 1]}).to_parquet(tmp_path / odd / f"{odd}.pq")
    other = ray.data.from_pandas(pandas.DataFrame({odd: ["y"]}))
    query = f"""SELECT * FROM {name} JOIN "'" USING ({name})
                WHERE AI.SCORE({name}) > 0 ORDER BY rowid"""
    tables = {odd: [tmp_path / odd / f"{odd}.pq"], "'": other}
    result = spanwise.ray.sql(query, tables, partition=odd, document=odd, **SETTINGS)
    assert (result.rows.columns, result.rows.fetchall()) == ([odd, "rowid"], [("y", 1)])


def test_an_empty_table(cluster):
    empty = duckdb.sql(REVIEWS.format(0, 0)).to_arrow_table()
    result = spanwise.ray.sql(SCORES, {"reviews": empty}, **SETTINGS)
    assert described(result.rows) == local(f"{SCORES} LIMIT 0")[0]
    assert result.stats["model_calls"] == 0


def test_a_failed_row_stops_the_query_and_the_answers_are_kept(cluster, cache_dir):
    rows = pandas.DataFrame({"id": range(4), "review": ["a", "b", "c", "long " * 2000]})
    options = {"model": TINY, "cache_dir": cache_dir, "kv_memory": "200KB"}
    with pytest.raises(Error, match=r"^[^\n]*long long[^\n]*$"):
        spanwise.ray.sql(SCORES, {"reviews": rows}, **options)
    result = spanwise.ray.sql(SCORES, {"reviews": rows}, on_error="null", **options)
    assert [score is None for _, score in result.rows.fetchall()] == [False, False, False, True]
    assert [result.stats[n] for n in ("model_calls", "stored_answers", "failed_rows")] == [0, 3, 1]
    assert [document[:9] for document, _ in result.errors] == ["long long"]


def test_the_workers_answers_outlive_a_finish_that_fails(reviews, cache_dir):
    options = {"model": TINY, "cache_dir": cache_dir, "workers": 1}
    total = (
        f"SELECT (sum(score)::VARCHAR || '{{}}')::DOUBLE FROM ({SCORES.replace('{0}', '{{0}}')})"
    )
    with pytest.raises(Error, match="Could not convert"):
        spanwise.ray.sql(total.format("x"), {"reviews": reviews}, **options)
    result = spanwise.ray.sql(total.format(""), {"reviews": reviews}, **options)
    assert (result.stats["model_calls"], result.stats["stored_answers"]) == (0, 12)


def test_the_token_budget_is_for_all_partitions(reviews):
    budget = local(SCORES)[1]["fresh_tokens"] * 2 // 3
    with pytest.raises(Error, match="token_budget"):
        spanwise.ray.sql(SCORES, {"reviews": reviews}, token_budget=budget, **SETTINGS)
    deadline = time.monotonic() + 60
    while live_workers():
        assert time.monotonic() < deadline, "A failed query has left its workers running."
        time.sleep(0.05)


def test_explain(reviews):
    query = "SELECT count(*) FROM reviews WHERE AI.IF(review)"
    workers, driver = spanwise.ray.explain(query, {"reviews": reviews}, **SETTINGS).splitlines()
    assert "ai_if" in workers and "count" not in workers
    assert "count" in driver and "ai_if" not in driver


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": "SELEC 1"}, "syntax error"),
        ({"query": "SELECT nope FROM reviews"}, "nope"),
        ({"query": "SELECT rowid FROM reviews"}, "rowid"),
        ({"query": "FROM reviews WHERE id = $1"}, "no parameters"),
        ({"query": ""}, "one SELECT"),
        ({"query": "FROM reviews; FROM reviews"}, "one SELECT"),
        ({"query": "DELETE FROM reviews"}, "one SELECT"),
        ({"query": "PIVOT reviews ON title"}, "PIVOT"),
        ({"query": None}, "must be a string"),
        ({"tables": "reviews"}, "must be a dict"),
        ({"tables": {"reviews": "missing/*.parquet"}}, "no Parquet file"),
        ({"tables": {"reviews": __file__}}, "(?i)parquet"),
        ({"tables": {"reviews": []}}, "empty list"),
        ({"tables": {"reviews": 3}}, "must be a Ray Dataset"),
        ({"tables": {"a": "a", "b": "b"}}, "Set `partition`"),
        ({"partition": "other"}, "Set `partition`"),
        ({"document": "nope"}, "`document` must be"),
        ({"workers": 0}, "whole number"),
        ({"partitions": "2"}, "whole number"),
        ({"workers": 3}, "room for 2 workers"),
        ({"device": "cuda"}, "room for 0 workers"),
        ({"device": "cuda:1"}, "no number"),
        ({"colour": "red"}, "no setting"),
    ],
)
def test_bad_input(change, message, reviews):
    with pytest.raises(Error, match=message):
        spanwise.ray.sql(**{"query": SCORES, "tables": {"reviews": reviews}} | SETTINGS | change)


def test_bad_input_of_a_span_query(reviews):
    with pytest.raises(Error, match="parameter question"):
        spanwise.ray.run_many(g(user(param("question"))), reviews, **SETTINGS)
    with pytest.raises(Error, match="another `output`"):
        spanwise.ray.run_many(g(user(param("review"))), reviews, output="Title", **SETTINGS)


def test_the_manual(reviews, monkeypatch):
    monkeypatch.chdir(reviews.parent)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S))
    names = {"SETTINGS": SETTINGS}
    exec(re.sub(r'model="[^"]*"', "**SETTINGS", code), names)
    assert names["result"].stats["model_calls"] == 24
    assert duckdb.sql("SELECT count(answer) FROM 'summaries/*.parquet'").fetchall() == [(35,)]
