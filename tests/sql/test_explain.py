import json
import re
import shutil

import pytest

import spanwise
from doors import ROOT, TINY, stats

JOIN = """SELECT d.id FROM terms, docs d WHERE AI.IF(PROMPT('Good? {0}', text), threshold => 0,
    selectivity => 1) AND AI.IF(PROMPT('Is {0} in {1}?', term, text))"""


def operators(con, query, analyze=""):
    def walk(node):
        if "Rewound" in node.get("extra_info", {}):
            yield node["extra_info"]
        for key in ("children", "operator"):
            for child in node.get(key, []):
                yield from walk(child)

    plan = json.loads(con.execute(f"EXPLAIN ({analyze} FORMAT json) {query}").fetchall()[0][1])
    return list(walk(plan[0] if isinstance(plan, list) else plan))


def number(text):
    return float(re.search(r"[\d,.]+", text)[0].replace(",", ""))


@pytest.fixture
def no_weights(tmp_path, request):
    return shutil.copytree(
        getattr(request, "param", TINY),
        tmp_path / "m",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )


def add_tables(con):
    con.execute("""CREATE TABLE terms AS SELECT md5(range::VARCHAR)[:9] AS term FROM range(12);
        CREATE TABLE docs AS
        SELECT range id, repeat(md5(range::VARCHAR), 9) AS text FROM range(30)""")


@pytest.mark.parametrize("source", ["docs", "'{}/docs.csv'", "'{}/docs.parquet'", "'{}/docs.json'"])
def test_estimates_need_no_weights_and_are_near(source, no_weights, tmp_path):
    with spanwise.connect(model=no_weights) as con:
        add_tables(con)
        if source != "docs":
            con.execute(f"COPY docs TO {source.format(tmp_path)}")
        query = JOIN.replace("docs d", f"{source.format(tmp_path)} d")
        [plan] = operators(con, query)
        assert stats(con, total=True)["model_calls"] == 0
        con.execute("SET spanwise_model = ?", [TINY])
        con.execute(query).fetchall()
        actual = stats(con)
    assert [key for key in plan if "Stage" in key] == ["Stage 1, filter", "Stage 2, inner join"]
    assert plan["Kept"].startswith("text")
    assert {"KV budget", "Chunk size", "Speed of light"} <= plan.keys()
    assert number(plan["Estimated calls"]) == pytest.approx(actual["model_calls"], rel=0.1)
    assert number(plan["Estimated tokens"]) == pytest.approx(actual["fresh_tokens"], rel=0.1)


@pytest.mark.parametrize(("limit", "calls"), [("", 30), ("LIMIT 7", 7)])
def test_estimates_know_of_merged_calls_and_limits(limit, calls, tmp_path):
    with spanwise.connect(model=TINY) as con:
        add_tables(con)
        con.execute(f"COPY docs TO '{tmp_path}/docs.csv'")
        ask = "AI.SCORE(PROMPT('A {0}', text)), AI.IF(PROMPT('A {0}', text))"
        [plan] = operators(con, f"SELECT {ask} FROM '{tmp_path}/docs.csv' {limit}")
    assert number(plan["Estimated calls"]) == calls


def test_analyze_gives_the_actual_figures():
    with spanwise.connect(model=TINY) as con:
        add_tables(con)
        [plan] = operators(con, JOIN, "ANALYZE,")
        assert number(plan["Model calls"]) == stats(con)["model_calls"] == 30 + 30 * 12
        assert number(plan["Fresh tokens"]) == stats(con)["fresh_tokens"]


@pytest.mark.parametrize("no_weights", [ROOT / "tests/fixtures/models/qwen3"], indirect=True)
def test_qwen3_on_an_h100_takes_the_published_time(no_weights):
    """Qwen3-4B in FP8, over 5,000 reviews with 1,759,233 tokens, takes 6.64 s."""
    config = {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
    }
    (no_weights / "config.json").write_text(json.dumps(config))
    with spanwise.connect(model=no_weights, explain_machine="h100", dollars_per_hour=3.6) as con:
        con.execute("""CREATE TABLE reviews AS
            SELECT format('{:04}', range * 7919 % 5000) || repeat('7', 328) AS review
            FROM range(5000)""")
        [plan] = operators(con, "FROM reviews WHERE AI.IF(PROMPT('Good? {0}', review))")
    seconds, dollars = re.fullmatch(
        r"(\S+) s and \$(\S+) on an H100", plan["Speed of light"]
    ).groups()
    assert number(plan["Estimated tokens"]) == pytest.approx(1_759_233, rel=0.003)
    assert float(seconds) == pytest.approx(6.64, abs=0.03)
    assert float(dollars) == pytest.approx(6.64 / 1000, abs=0.0001)
