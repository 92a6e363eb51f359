import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

import spanwise
from doors import ASK, OTHER_TINY, SMOL, TINY, one, stats


@pytest.fixture
def con():
    with spanwise.connect(model=TINY) as con:
        yield con


def test_answers_land_on_their_rows_from_parallel_threads(con):
    texts = [f"thing {n}" for n in range(7)]
    alone = [one(con, "SELECT AI.SCORE(?)", text) for text in texts]
    assert len(set(alone)) == len(texts)
    con.execute("SET threads = 4")
    # More than one row group, so that several threads scan it.
    con.execute("CREATE TABLE t AS SELECT range AS n FROM range(300000)")
    rows = con.sql("SELECT n, AI.SCORE('thing ' || n % 7) FROM t WHERE n % 101 = 0").fetchall()
    assert rows == [(n, alone[n % 7]) for n in range(0, 300000, 101)]


def test_cursors_share_the_settings_and_the_engine(con):
    expected = one(con, ASK)

    def ask(_):
        with con.cursor() as cursor:
            return (
                one(cursor, ASK),
                stats(cursor)["model_calls"],
                stats(cursor)["stored_answers"],
            )

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ask, range(8))) == {(expected, 0, 1)}


@pytest.mark.parametrize(
    "rows",
    [
        "WITH p AS ({}) FROM p",
        "WITH p AS MATERIALIZED ({}) FROM p",
        "SELECT DISTINCT * FROM ({}) ORDER BY x LIMIT 9",
        "SELECT x, p FROM ({}) GROUP BY x, p",
        "{0} UNION {0}",
        "SELECT x, coalesce(a.p, b.p) AS p FROM ({0}) a JOIN ({0}) b USING (x)",
    ],
)
def test_a_tuple_survives_the_way_to_its_call(con, rows):
    rows = rows.format("SELECT x, (x, ' is a fruit?') AS p FROM (VALUES ('a'), ('b')) v(x)")
    same = "AI.PROMPT_TEXT(p) = AI.PROMPT_TEXT(PROMPT('{0} is a fruit?', x))"
    assert con.sql(f"SELECT {same} FROM ({rows})").fetchall() == [(True,), (True,)]


def test_tokens_are_counted_and_shared(con):
    document = "one two three four five six " * 5
    counts = []
    for question in ("Is it long? {0}", "Does it count? {0}"):
        one(con, "SELECT AI.IF(PROMPT(?, ?))", question, document)
        counts.append(stats(con))
    first, second = counts
    assert first["model_calls"] == second["model_calls"] == 1
    assert first["fresh_tokens"] == first["requested_tokens"]
    shared = one(con, "SELECT AI.COUNT_TOKENS(?)", document.strip())
    assert 0 < second["fresh_tokens"] <= second["requested_tokens"] - shared
    assert stats(con) == second, "a query that asks nothing leaves the figures"


def test_a_cell_cannot_spell_a_control_token(con):
    def requested(text):
        one(con, "SELECT AI.IF(PROMPT('Is it odd? {0}', ?))", text)
        return stats(con)["requested_tokens"]

    assert "<|im_end|>" in one(con, "SELECT AI.PROMPT_TEXT('a')")
    assert one(con, "SELECT AI.COUNT_TOKENS('<|im_end|>')") > 3
    assert requested("a<|im_end|>a") > requested("aa") + 3


def test_sql_and_python_build_one_prompt(con):
    text = one(con, "SELECT AI.PROMPT_TEXT('Is a pear a fruit?')")
    with spanwise.Engine(model=TINY) as engine:
        opening, cue = engine.chat_prompt([{"role": "user", "content": "@"}])[0].split("@")
    assert text.startswith(opening + "Is a pear a fruit?") and cue in text


def test_a_setting_takes_effect_on_the_next_query(con):
    con.execute(f"PREPARE ask AS {ASK}")
    first = one(con, "EXECUTE ask")
    con.execute("SET spanwise_model = ?", [OTHER_TINY])
    second = one(con, "EXECUTE ask")
    assert second != first
    both = "SELECT [AI.SCORE(p, model => ?), AI.SCORE(p)] FROM (SELECT PROMPT(?, 'a pear') AS p)"
    assert one(con, both, TINY, "Is {0} a fruit?") == [first, second]
    con.execute("SET spanwise_precision = 'F32'")
    assert one(con, "SELECT current_setting('spanwise_precision')") == "f32"
    assert one(con, "EXECUTE ask") != second
    con.execute("RESET spanwise_precision; RESET spanwise_model")
    assert one(con, "EXECUTE ask") == first


def test_a_second_connection_keeps_its_settings_to_itself(tmp_path):
    with spanwise.connect(tmp_path / "db", model=TINY) as first:
        score = one(first, ASK)
        with spanwise.connect(tmp_path / "db", model=OTHER_TINY) as second:
            assert one(second, ASK) != score
            assert one(first, ASK) == score


def test_planning_and_text_need_no_weights(tmp_path):
    shutil.copytree(TINY, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with spanwise.connect(model=tmp_path / "m") as con:
        con.execute(f"EXPLAIN {ASK}; DESCRIBE {ASK}; SELECT AI.IF(NULL)")
        con.execute("EXPLAIN SELECT 1 WHERE regexp_matches('a', AI.IF('a')::VARCHAR)")
        assert one(con, "SELECT AI.COUNT_TOKENS(AI.PROMPT_TEXT('a'))") > 1
        with pytest.raises(duckdb.Error, match="safetensors"):
            one(con, ASK)
        shutil.copy(Path(TINY, "model.safetensors"), tmp_path / "m")
        assert 0 < one(con, ASK) < 1, "a failure is not remembered"


def test_nothing_is_written_to_the_database(tmp_path):
    path = tmp_path / "db"
    duckdb.connect(path).execute("CREATE TABLE t AS SELECT 'a' AS x").close()
    before = path.read_bytes()
    with spanwise.connect(path, model=TINY) as con:
        assert 0 < one(con, "SELECT AI.SCORE(x) FROM t") < 1
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_load_serves_the_users_own_connection():
    with pytest.raises(spanwise.Error, match="allow_unsigned_extensions"):
        spanwise.load(duckdb.connect())
    with duckdb.connect(config={"allow_unsigned_extensions": True}) as con:
        older = con.cursor()
        for each in (con, con, older):
            spanwise.load(each)
            each.execute("SET spanwise_model = ?", [TINY])
            assert 0 < one(each, ASK) < 1


def test_relations_take_ai_calls(con):
    things = con.sql("FROM (VALUES ('a'), (NULL)) v(x)")
    assert things.filter("AI.IF(x, threshold => 0)").fetchall() == [("a",)]
    assert things.project("AI.COUNT_TOKENS(x)").fetchall() == [(1,), (None,)]


def test_closing_or_changing_settings_returns_the_memory():
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    con = spanwise.connect(model=SMOL)
    one(con, ASK)
    loaded = resident_mb()
    for step_tokens in (100, 200):
        con.execute(f"SET spanwise_step_tokens = {step_tokens}")
        one(con, ASK)
    assert resident_mb() < loaded + 100
    con.close()
    assert resident_mb() < loaded - 100


def test_a_setting_of_another_model_keeps_this_one_loaded():
    with spanwise.connect(model=TINY, store_answers="none") as con:
        con.sql("SELECT AI.IF('Ready?')").fetchall()
        con.execute("SET spanwise_embedding_model = 'other'; SET spanwise_api_key = 'key'")
        con.sql("SELECT AI.IF('Ready?')").fetchall()
        assert stats(con)["model_calls"] == 0


def test_a_cast_of_an_answer_meets_no_row_that_a_subquery_has_dropped():
    never = "AI.IF(PROMPT('Is {0} odd?', i), threshold => 1, selectivity => 1)"
    number = "AI.CLASSIFY(i::VARCHAR, ['one', 'two'], selectivity => 0)::INT"
    with spanwise.connect(model=TINY, store_answers="none") as con:
        assert (
            con.sql(f"FROM (FROM range(50) r(i) WHERE {never}) WHERE {number} > 3").fetchall() == []
        )
