"""Nothing is lost: after an error or a kill, a query computes only what is missing."""

import ctypes
import json
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import pytest

import spanwise
from doors import OTHER_TINY, ROOT, SPANWISE, TINY, failure, one, output, stats


def scores(rows, first=0):
    call = "AI.SCORE(PROMPT('Is {0} odd?', repeat(md5(range::VARCHAR), 8)))"
    return f"SELECT md5(list({call})::VARCHAR) FROM range({first}, {rows})"


def run(query, model=TINY, **settings):
    """On a new engine. Returns the result, the calls made and the stored answers used."""
    with spanwise.connect(model=model, **settings) as con:
        return one(con, query), stats(con)["model_calls"], stats(con)["stored_answers"]


def stop_early(query):
    with pytest.raises(duckdb.Error, match="token_budget"):
        run(query, token_budget=5000)


def on_disk():
    info = json.loads(output("cache", "info", "--format", "json", closing_line=False))
    return info["unfinished_answers"], info["kept_answers"]


def start(query):
    command = [*SPANWISE, "sql", query, "--model", TINY, "--format", "csv", "--set", "threads=1"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def wait_for_answers(cache_dir, count):
    for _ in range(6000):
        time.sleep(0.005)
        if (cache_dir / "answers.sqlite-wal").exists() and spanwise._core.summarize_store(
            cache_dir
        )["unfinished_answers"] >= count:
            return
    raise TimeoutError


def test_a_killed_query_resumes_and_then_leaves_nothing(cache_dir):
    query = scores(4000)
    saved = 0
    for more in (1, 300, 700):
        with start(query) as child:
            wait_for_answers(cache_dir, on_disk()[0] + saved + more)
            child.kill()
        saved += more
    result, calls, stored = run(query)
    assert calls + stored == 4000
    assert saved <= stored < 4000
    assert result == run(query, store_answers="none")[0]
    assert on_disk() == (0, 0)


def test_an_interrupted_query_stops_and_keeps_its_answers():
    with spanwise.connect(model=TINY) as con, ThreadPoolExecutor(1) as pool:
        running = pool.submit(one, con, scores(10**8))
        try:
            while not running.done() and on_disk()[0] == 0:
                pass
        finally:
            con.interrupt()
        with pytest.raises(duckdb.InterruptException):
            running.result()
        saved = on_disk()[0]
        one(con, "SELECT AI.SCORE('a')")
        assert stats(con)["model_calls"] == 1
        assert on_disk()[0] == saved > 0


def test_a_trial_takes_nothing_from_an_unfinished_job():
    stop_early(scores(100))
    saved = on_disk()[0]
    assert 10 < saved < 100
    assert run(scores(50))[2] < saved
    assert run(scores(100))[1:] == (100 - saved, saved)


def test_answers_stay_until_their_transaction_commits():
    with spanwise.connect(model=TINY) as con:
        con.execute(f"BEGIN; CREATE TABLE t AS {scores(9)}; ROLLBACK")
        assert on_disk() == (9, 0)
        con.execute(f"BEGIN; CREATE TABLE t AS {scores(9)}")
        assert (stats(con)["model_calls"], stats(con)["stored_answers"]) == (0, 9)
        con.execute("COMMIT")
    assert on_disk() == (0, 0)


def test_a_script_is_one_job():
    script = f"CREATE TABLE t AS {scores(9)}; SELECT * FROM t"
    failure("sql", script + "ypo", "--model", TINY)
    assert on_disk() == (9, 0)
    output("sql", script, "--model", TINY)
    assert on_disk() == (0, 0)


def test_all_keeps_each_answer_once_and_needs_no_weights_loaded(cache_dir):
    first = run(scores(20), store_answers="all")
    assert run(scores(30), store_answers="all")[1:] == (10, 20)
    assert run(scores(20)) == (first[0], 0, 20)
    assert run(scores(20), store_answers="none") == first
    assert on_disk() == (0, 30)
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in cache_dir.iterdir()} == {0o600}
    output("cache", "clear", closing_line=False)
    assert on_disk() == (0, 0)


def test_none_writes_nothing(cache_dir):
    run(scores(5), store_answers="none")
    assert on_disk() == (0, 0)
    assert not cache_dir.exists()


def test_an_answer_belongs_to_the_models_content_and_arithmetic(tmp_path):
    run(scores(5), store_answers="all")
    copy = shutil.copytree(TINY, tmp_path / "copy")
    assert run(scores(5), model=copy)[1] == 0
    for change in ({"precision": "f32"}, {"device": "null"}, {"model": OTHER_TINY}):
        assert run(scores(5), **change)[1] == 5
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert run(scores(5), model=copy)[1] == 5


def test_an_answer_belongs_to_every_argument_that_can_change_it():
    calls = [
        "AI.SCORE(PROMPT('Is {0} like {1}?', 'a', 'b'))",
        "AI.SCORE(PROMPT('Is {0} like {1}?', 'a', 'c'))",
        "AI.SCORE(PROMPT('Is {0} like {1}?', 'a', 'b'), anchor => 1)",
        "AI.SCORE(PROMPT('Is {0} like {1}?', 'a', 'b'), examples => [('c', true)])",
        "AI.SCORE(PROMPT('Is {0} like {1}?', 'a', 'b'), examples => [('c', false)])",
        "AI.CLASSIFY('a', ['b', 'c'])",
        "AI.CLASSIFY('a', ['c', 'b'])",
        "AI.CLASSIFY('a', [('b', 'first'), ('c', 'second')])",
        "AI.CLASSIFY('a', ['b', 'c'], probabilities => true)",
        "AI.CLASSIFY('a', ['b', 'c'], output_mode => 'multi')",
        "AI.CLASSIFY('a', ['b', 'c'], task_description => 'Sort.')",
        "AI.EXTRACT('a', {b: 'B?'})",
        "AI.EXTRACT('a', {c: 'B?'})",
        "AI.EXTRACT('a', {b: 'C?'})",
        "AI.MAP('a', 'B.', max_tokens => 2)",
        "AI.MAP('a', 'C.', max_tokens => 2)",
        "AI.GENERATE('a', max_tokens => 2)",
        "AI.GENERATE('a', max_tokens => 3)",
        "AI.GENERATE('a', max_tokens => 2, temperature => 1, seed => 1)",
        "AI.GENERATE('a', max_tokens => 2, temperature => 1, seed => 2)",
        "AI.GENERATE('a', max_tokens => 2, temperature => 2, seed => 1)",
        "AI.GENERATE('a', output_schema => 'b TINYINT')",
        "AI.GENERATE('a', output_schema => 'b UTINYINT')",
        "AI.GENERATE('a', output_schema => 'b TINYINT NOT NULL')",
    ]
    for expected in ((1, 0), (0, 1)):
        with spanwise.connect(model=TINY, store_answers="all") as con:
            for call in calls:
                one(con, f"SELECT {call}")
                assert (stats(con)["model_calls"], stats(con)["stored_answers"]) == expected, call


def test_a_failed_call_is_not_stored():
    query = "SELECT AI.GENERATE('a', output_schema => 'long_name INT', max_tokens => 2)"
    assert run(query, store_answers="all", on_error="null") == (None, 1, 0)
    assert on_disk() == (0, 0)
    with pytest.raises(duckdb.Error, match="not complete"):
        run(query, store_answers="all")


def test_a_truncated_rows_answer_is_not_that_of_the_whole_row():
    query = "SELECT AI.SCORE(PROMPT('Good? {0}', repeat('é long', 2000)))"
    assert run(query, store_answers="all", on_error="truncate")[1] == 1
    with pytest.raises(duckdb.Error, match="cannot read the row"):
        run(query, store_answers="all")


def test_the_answers_before_a_row_that_is_too_long_are_kept():
    query = """SELECT count(AI.SCORE(PROMPT('Odd? {0}',
        CASE WHEN range < 9999 THEN range::VARCHAR ELSE repeat('é long', 2000) END)))
        FROM range(10000)"""
    with spanwise.connect(model=TINY, device="null") as con:
        with pytest.raises(duckdb.Error, match="cannot read the row"):
            one(con, query)
        finished = stats(con, total=True)["model_calls"]
    assert finished > 0
    assert run(query, device="null", on_error="null") == (9999, 9999 - finished, finished)


def test_a_stopped_job_goes_after_a_week_and_a_running_one_never(cache_dir):
    stop_early(scores(100))
    with spanwise.connect(model=TINY) as running:
        running.execute(f"BEGIN; {scores(1007, 1000)}").fetchall()
        with closing(sqlite3.connect(cache_dir / "answers.sqlite")) as store, store:
            store.execute("UPDATE jobs SET written = written - 8 * 86400")
        run(scores(1007, 1000))
        assert on_disk() == (7, 0)
        output("cache", "clear", closing_line=False)
        assert on_disk() == (7, 0)


def test_processes_share_a_new_store():
    children = [start(scores(500)) for _ in range(3)]
    results = {child.communicate()[0].split()[-1] for child in children}
    assert [child.returncode for child in children] == [0, 0, 0]
    assert results == {run(scores(500), store_answers="none")[0]}
    assert on_disk() == (0, 0)


def test_a_full_disk_is_named():
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    line = failure("sql", scores(5000), "--model", TINY, preexec_fn=limit)
    assert "Cannot store answers in" in line and "store_answers" in line
    assert on_disk()[0] > 0

    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    output("cache", "clear", preexec_fn=no_room, closing_line=False)
    assert on_disk()[0] == 0


@pytest.mark.parametrize("has_store", [False, True])
def test_a_folder_that_cannot_be_written_is_named(cache_dir, has_store):
    def obey_permissions():
        drop_from_bounding_set, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)

    cache_dir.mkdir()
    if has_store:
        run(scores(5), store_answers="all")
    for path in [*cache_dir.iterdir(), cache_dir]:
        path.chmod(0o500)
    query = ["sql", scores(9), "--model", TINY]
    line = failure(*query, preexec_fn=obey_permissions)
    assert "Cannot store answers in" in line and "store_answers" in line
    assert output(*query, "--set", "store_answers=none", preexec_fn=obey_permissions)


def test_a_store_of_version_1_keeps_its_answers(cache_dir):
    run(scores(5), store_answers="all")
    with closing(sqlite3.connect(cache_dir / "answers.sqlite")) as store:
        store.executescript("DROP TABLE results; PRAGMA user_version = 1")
    assert run(scores(7))[1] == 2


def test_a_store_that_cannot_be_used_is_named(cache_dir, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(duckdb.Error, match=r"Cannot store answers in .*file.*Not a directory"):
        run(scores(1), cache_dir=tmp_path / "file/inside")
    run(scores(1))
    with closing(sqlite3.connect(cache_dir / "answers.sqlite")) as store:
        store.execute("PRAGMA user_version = 3")
    with pytest.raises(duckdb.Error, match="later version"):
        run(scores(1))
    (cache_dir / "answers.sqlite").write_text("not a database" * 100)
    with pytest.raises(duckdb.Error, match=r"answers\.sqlite is damaged"):
        run(scores(1))


@pytest.mark.parametrize(
    ("model", "call", "file", "change"),
    [
        (
            "llama",
            "AI.GENERATE('Hi', max_tokens => 3, model => ?)",
            "generation_config.json",
            {"eos_token_id": 9},
        ),
        (
            "bert",
            "AI.EMBED('a b c d e f', model => ?)",
            "sentence_bert_config.json",
            {"max_seq_length": 5},
        ),
    ],
)
def test_an_answer_is_not_reused_once_a_small_file_changes_it(tmp_path, model, call, file, change):
    folder = shutil.copytree(ROOT / "tests/fixtures/models" / model, tmp_path / "model")

    def stored():
        with spanwise.connect(store_answers="all") as con:
            con.execute("SELECT " + call.replace("?", f"'{folder}'")).fetchall()
            return stats(con)["stored_answers"]

    assert [stored(), stored()] == [0, 1]
    (folder / file).write_text(json.dumps(change))
    assert stored() == 0


def test_sql_and_span_queries_of_one_process_share_a_store(tmp_path):
    def sql(settings):
        with spanwise.connect(**settings) as con:
            return one(con, "SELECT count(AI.IF('a' || range)) FROM range(3000)")

    def spans(settings):
        with spanwise.Engine(**settings) as engine:
            query = spanwise.g(spanwise.user(spanwise.param("n")), max_tokens=1, temperature=0)
            return len(engine.prepare(query).run_many([{"n": n} for n in range(3000)]))

    for attempt in range(10):
        settings = {
            "model": TINY,
            "device": "null",
            "store_answers": "all",
            "cache_dir": tmp_path / str(attempt),
        }
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lambda door, given=settings: door(given), [sql, spans])) == [
                3000,
                3000,
            ]
