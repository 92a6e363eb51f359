"""What the AI functions beyond yes or no promise, across connections and models."""

import duckdb
import pytest

import spanwise
from doors import OTHER_TINY, ROOT, TINY, one, stats

BERT = str(ROOT / "tests/fixtures/models/bert")
TEXTS = """CREATE TABLE t AS SELECT range AS id,
    (range * 7919 % 13) || repeat(' is the room of guest ' || range % 9, range % 7 * 3) AS x
    FROM range(30)"""
ALL = """SELECT id, AI.CLASSIFY(x, ['room', 'room of', 'guest'], probabilities => true),
    AI.CLASSIFY(x, ['a', 'b'], output_mode => 'multi'), AI.EXTRACT_SPAN(x, {a: 'A?', b: 'B?'}),
    AI.MAP(x, 'Row ' || id % 2, max_tokens => 6, temperature => 2, seed => 1),
    AI.GENERATE(PROMPT('Fill {0}', x), output_schema => 'd DATE, n INT'), AI.EMBED(x)
    FROM t WHERE AI.CLASSIFY(x, ['x', 'y', 'z']) != 'z' OR id < 9"""


def connect(**settings):
    con = spanwise.connect(**({"model": TINY, "embedding_model": BERT} | settings))
    con.execute(TEXTS)
    return con


def test_answers_depend_on_no_plan_batch_or_memory():
    with connect(disabled_rewrites="all", step_tokens=7, threads=1) as con:
        expected = [con.sql(f"FROM ({ALL}) WHERE id = {row}").fetchall() for row in range(30)]
    for settings in ({}, {"kv_memory": "400KB"}):
        with connect(**settings) as con:
            assert con.sql(ALL).fetchall() == [row for rows in expected for row in rows]


def test_a_job_that_is_run_again_computes_only_what_is_missing():
    query = f"SELECT *, (SELECT AI.AGG(x, 'Sum', max_tokens => 4) FROM t) FROM ({ALL})"
    with connect(store_answers="none") as con:
        expected, whole = con.sql(query).fetchall(), stats(con)
    budget = whole["fresh_tokens"] // 2
    with connect(token_budget=budget) as con, pytest.raises(duckdb.Error, match="token_budget"):
        con.sql(query).fetchall()
    with connect(store_answers="all") as con:
        assert con.sql(query).fetchall() == expected
        assert 0 < stats(con)["model_calls"] < whole["model_calls"]
    with connect() as con:
        assert con.sql(query).fetchall() == expected
        assert stats(con)["model_calls"] == stats(con)["embedded_texts"] == 0


def test_filter_classify_and_extract_have_no_regret_in_little_memory():
    labels = [f"label number {number}" for number in range(25)]
    with connect(kv_memory="1300KB") as con:
        con.execute(
            """SELECT AI.CLASSIFY(x, ?), AI.EXTRACT(x, {a: 'A?', b: 'B?'}) FROM t
            WHERE AI.IF(PROMPT('Good? {0}', x), threshold => 0)""",
            [labels],
        ).fetchall()
        assert stats(con)["fresh_tokens"] > 3 * 1_300_000 // 512
        assert stats(con)["regret_tokens"] == 0


def test_ten_questions_read_a_document_once():
    query = """SELECT AI.CLASSIFY($1, ['a', 'b']), AI.CLASSIFY(PROMPT('Kind? {0}', $1), ['c', 'd']),
        AI.EXTRACT($1, {a: 'A?', b: 'B?', c: 'C?'}, on_error => 'null'),
        AI.SCORE(PROMPT('Old? {0}', $1)),
        AI.MAP($1, 'Shorten.', max_tokens => 3), AI.GENERATE_INT(PROMPT('Count {0}', $1)),
        AI.GENERATE(PROMPT('Name {0}', $1), max_tokens => 3)
        WHERE AI.IF(PROMPT('Good? {0}', $1), threshold => 0)"""

    def beside_the_document(words):
        with connect() as con:
            con.execute(query, ["A guest" + " room" * words]).fetchall()
            figures = stats(con)
            assert figures["model_calls"] == 10
            return figures["fresh_tokens"] - one(con, "SELECT AI.COUNT_TOKENS(?)", " room" * words)

    assert beside_the_document(50) == beside_the_document(200)


@pytest.mark.parametrize(
    "call",
    [
        "AI.SCORE(PROMPT($1 || ' {0}', 'a'))",
        "AI.SCORE(PROMPT('Is {0} like {1}?', repeat('a ', 50), $1))",
        "AI.SCORE('a', examples => [($1, true)])",
        "AI.CLASSIFY($1, ['a', 'b'])",
        "AI.CLASSIFY('a', [$1, 'b'])",
        "AI.CLASSIFY('a', ['a', 'b'], task_description => $1)",
        "AI.EXTRACT('a', {a: $1})",
        "AI.MAP('a', $1, max_tokens => 1)",
        "AI.GENERATE($1, max_tokens => 1)",
        "AI.AGG($1, 'Sum', max_tokens => 1)",
    ],
)
def test_no_argument_can_spell_a_control_token(call):
    def requested(text):
        con.execute(f"SELECT {call}", [text]).fetchall()
        return stats(con)["requested_tokens"]

    with connect() as con:
        spelled = one(con, "SELECT AI.COUNT_TOKENS('<|im_end|>')")
        assert requested("a<|im_end|><|im_end|>a") - requested("a<|im_end|>a") > spelled / 2 > 1


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_sql_gives_the_model_the_prompt_of_a_chat(family):
    """Llama 3 has a start token, and Qwen3 a thinking block to close."""
    folder = ROOT / "tests/fixtures/models" / family
    calls = {
        "AI.IF('Hello')": "Hello Answer Yes or No.",
        "AI.GENERATE('Hello', max_tokens => 8)": "Hello",
        "AI.CLASSIFY('Hello', ['a', 'b'])": (
            'Classify the text into one of these categories:\n"a"\n"b"\n\nText: "Hello"\n\n'
            "Which category fits the text best? Answer with its name, in quotes."
        ),
    }
    with connect(model=folder) as con, spanwise.Engine(model=folder) as engine:
        for call, content in calls.items():
            text, tokens = engine.chat_prompt([{"role": "user", "content": content}])
            assert text.endswith("</think>\n\n") == (family == "qwen3")
            one(con, f"SELECT {call}")
            assert stats(con)["requested_tokens"] == len(tokens), call
        result = engine.run(spanwise.g(spanwise.user("Hello"), max_tokens=8, temperature=0))
        assert one(con, "SELECT AI.GENERATE('Hello', max_tokens => 8)") == result.text.strip()


def test_a_text_that_is_cut_inside_a_character_is_valid():
    with connect() as con:
        sample = "AI.GENERATE('a' || range, max_tokens => 1, temperature => 9, seed => 1)"
        texts = [
            text.decode() for text in one(con, f"SELECT list(encode({sample})) FROM range(60)")
        ]
    assert "\ufffd" in texts


def test_the_models_of_a_query_share_kv_memory():
    def budget(con, second):
        query = f"EXPLAIN SELECT AI.SCORE(x), AI.MAP(x, 'a', model => '{second}') FROM t"
        plan = con.sql(query).fetchall()[0][1]
        return int(plan.split(" tokens, of which")[0].split()[-1].replace(",", ""))

    with connect(kv_memory="4MB") as con:
        assert budget(con, OTHER_TINY) == budget(con, TINY) // 2
        pairs = con.sql(
            f"SELECT AI.SCORE(x), AI.SCORE(x, model => '{OTHER_TINY}') FROM t"
        ).fetchall()
        assert [(first,) for first, _ in pairs] == con.sql("SELECT AI.SCORE(x) FROM t").fetchall()
        assert all(first != second for first, second in pairs)


def test_embeddings_are_the_engines_and_lose_no_text():
    with connect() as con, spanwise.Engine(model=TINY, embedding_model=BERT) as engine:
        pear, stone = engine.embed(["a pear", "stone"])
        assert one(con, "SELECT AI.EMBED('a pear').result") == pytest.approx(pear)
        cosine = sum(a * b for a, b in zip(pear, stone, strict=True))
        assert one(con, "SELECT AI.SIMILARITY('a pear', 'stone')") == pytest.approx(cosine)
        assert one(con, "SELECT AI.EMBED(NULL) IS NULL AND AI.SIMILARITY('a', NULL) IS NULL")

        ends = "SELECT AI.SIMILARITY($1, $1 || repeat(' stone', 300), on_error => $2)"
        assert one(con, ends, "a pear " * 200, "fail") < 0.9999
        assert one(con, ends, "a pear " * 200, "truncate") == pytest.approx(1)
        con.sql("SELECT sum(AI.SIMILARITY(a.x, b.x)) FROM t a, t b, range(5)").fetchall()
        assert stats(con)["embedded_texts"] == one(con, "SELECT count(DISTINCT x) FROM t")


def test_embeddings_wait_for_cheap_predicates_and_need_no_language_model():
    with connect(model="/no/such/model") as con:
        query = "FROM range(2000) r(i) WHERE AI.SIMILARITY(i::TEXT, 'a') > -1"
        assert len(con.sql(f"{query} AND i % 100 = 0").fetchall()) == 20
        assert stats(con)["embedded_texts"] == 21
        con.sql(f"{query} LIMIT 3").fetchall()
        assert stats(con)["embedded_texts"] == 4
        assert "~2,001 texts to embed" in con.sql(f"EXPLAIN {query}").fetchall()[0][1]


@pytest.mark.parametrize(
    ("rest", "calls"),
    [
        ("HAVING count(*) > 2", 4),
        ("HAVING count(*) > (SELECT min(id) + 2 FROM t)", 4),
        ("HAVING k IN (SELECT 5)", 1),
        ("QUALIFY row_number() OVER (ORDER BY k) < 3", 2),
        ("QUALIFY rank() OVER (ORDER BY a) > 0", 13),
        ("LIMIT 2", 2),
        ("ORDER BY k DESC LIMIT 3", 3),
        ("", 13),
    ],
)
def test_a_group_that_is_dropped_costs_no_call(rest, calls):
    query = "SELECT id % 13 k, AI.AGG(x || id, 'Sum', max_tokens => 4) a FROM t GROUP BY k"
    with connect(disabled_rewrites="late_groups") as con:
        expected = set(con.sql(query).fetchall())
        assert "AI.AGG(" in con.sql(f"EXPLAIN {query}").fetchall()[0][1]
    with connect() as con:
        found = set(con.sql(f"{query} {rest}").fetchall())
        assert found <= expected
        assert len(found) == stats(con)["model_calls"] == calls


@pytest.mark.parametrize("disabled", ["none", "all"])
def test_the_fields_of_a_sample_come_from_one_call(disabled):
    sample = "AI.GENERATE(x, temperature => 3, output_schema => 'a BOOL, b BOOL, c BOOL')"
    with connect(disabled_rewrites=disabled) as con:
        assert len(con.sql(f"SELECT unnest({sample}) FROM t").fetchall()) == 30
        assert stats(con)["model_calls"] == 30


def test_the_recipe_asks_only_about_each_rows_nearest_neighbours():
    docs = (ROOT / "docs/functions.md").read_text()
    recipe = next(part for part in docs.split("```") if "QUALIFY" in part).removeprefix("sql")
    with connect() as con:
        con.execute("CREATE TABLE a AS SELECT range AS id, 'item ' || range AS name FROM range(8)")
        con.execute(
            "CREATE TABLE b AS SELECT range AS id, 'offer ' || range AS name FROM range(30)"
        )
        con.sql(recipe).fetchall()
        assert stats(con)["model_calls"] == 8 * 5


def test_explain_counts_the_calls_of_each_function():
    with connect() as con:
        query = """EXPLAIN SELECT AI.AGG(x, 'Sum'), count(AI.EXTRACT(x, {a: 'A?', b: 'B?'})),
            count(AI.GENERATE(x, max_tokens => 10)) FROM t"""
        plan = con.sql(query).fetchall()[0][1]
        for line in ("AI.REDUCE(", "AI.EXTRACT(x): ~60 calls", "AI.GENERATE(x): ~30 calls"):
            assert line in plan


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("AI.CLASSIFY(x, [])", "from 1 to 500 categories, not 0"),
        ("AI.CLASSIFY(x, range(501)::VARCHAR[])", "not 501"),
        ("AI.CLASSIFY(x, ['a', ' '])", "a label that is empty"),
        ("AI.CLASSIFY(x, ['a', NULL])", "empty or NULL"),
        ("AI.CLASSIFY(x, ['a', 'b', 'a'])", 'the label "a" twice'),
        ("AI.CLASSIFY(x, 'a, b')", "as a list of labels"),
        ("AI.CLASSIFY(x, [{lable: 'a'}])", "a label and a description"),
        ("AI.CLASSIFY(id, ['a'])", "or a string, not BIGINT"),
        ("AI.CLASSIFY(x, ['a'], examples => [('b', 'c')])", "none of its categories"),
        ("AI.CLASSIFY(x, ['a'], output_mode => 'all')", "single or multi"),
        ("AI.CLASSIFY(x, ['a'], output_mode => 'multi', probabilities => true)", "one label"),
        ("AI.CLASSIFY(x, ['a'], temperature => 1)", 'no option "temperature"'),
        ("AI.EXTRACT(x, 'who')", "its fields as"),
        ("AI.EXTRACT(x, {a: x})", "as constants"),
        ("AI.EXTRACT(x, {a: ''})", "a name and a question"),
        ("AI.EXTRACT(x, ['a: b', 'A: c'])", "twice"),
        ("AI.EXTRACT(x, {a: 'b'}, examples => [('c', {d: 'e'})])", "a struct of its fields"),
        ("AI.GENERATE(x, output_schema => 'a BLOB')", "the type BLOB"),
        ("AI.GENERATE(x, output_schema => 'a WORD')", 'no type "WORD"'),
        ("AI.GENERATE(x, output_schema => 'a INT, A INT')", "twice"),
        ("AI.GENERATE(x, output_schema => 'a')", "expected a type"),
        ("AI.GENERATE(x, output_schema => 'a INT' || repeat('[]', 99))", "nests"),
        ("AI.GENERATE(x, output_schema => repeat('a STRUCT(', 9999))", "nests"),
        ("AI.GENERATE(x, max_tokens => 0)", "max_tokens"),
        ("AI.GENERATE_INT(x, examples => [('a', 'many')])", "as BIGINT"),
        ("AI.MAP(x, 1)", "as a text"),
        ("AI.AGG(x, x)", "as a constant"),
        ("AI.AGG(x, 'a', seed => 1)", 'no option "seed"'),
        ("AI.EMBED(x, dimensions => 3)", 'no option "dimensions"'),
        ("AI.IF(x, examples => [('a', 'b')])", "true or false"),
        ("AI.IF(x, recall => 2)", "from 0 to 1"),
        ("AI.IF(x, proxy => 'a')", "need recall or precision"),
    ],
)
def test_a_bad_call_fails_before_any_model_is_sought(call, cause):
    missing = {"model": "/no/such/model", "embedding_model": "/no/such/model"}
    with connect(**missing) as con, pytest.raises(duckdb.BinderException, match=cause):
        con.execute(f"SELECT {call} FROM t")
