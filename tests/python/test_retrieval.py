import json

import duckdb
import pytest

import spanwise
from doors import ROOT, TINY, cli, failure, output
from spanwise import cross, g, param, plus, retrieve, user

BERT = str(ROOT / "tests/fixtures/models/bert")
FACTS = {
    "cats": "Cats sleep for about fifteen hours a day.",
    "trains": "The night train to Vienna leaves at ten.",
    "bread": "Sourdough needs flour, water and salt.",
}


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    for name, fact in FACTS.items():
        (tmp_path / f"notes/{name}.md").write_text(fact)
    return tmp_path / "notes"


def test_the_real_model_agrees_with_sentence_transformers():
    texts, expected = zip(
        *json.loads((ROOT / "tests/fixtures/minilm.json").read_bytes()), strict=True
    )
    # That library drops the end of the last text, which is long.
    with spanwise.connect(on_error="truncate") as con:
        [(cut,)] = con.execute("SELECT AI.EMBED(?)", [texts[-1]]).fetchall()
    for ours, theirs in zip([*spanwise.Engine().embed(texts[:-1]), cut], expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_retrieve_finds_by_meaning(notes, tmp_path):
    with spanwise.Engine(model=TINY) as engine:
        engine.index(notes, tmp_path / "corpus")
        query = g(retrieve(tmp_path / "corpus", param("q"), k=1))
        assert '"trains: The night' in engine.explain(query, {"q": "railway timetable"})
        assert '"bread: Sourdough' in engine.explain(query, {"q": "baking ingredients"})


def test_every_kind_of_file_gives_the_same_passages(notes, tmp_path):
    engine = spanwise.Engine(embedding_model=BERT)
    expected = sorted(f"{name}: {fact}" for name, fact in FACTS.items())
    (notes / "cats.md").unlink()
    (notes / "cats.TXT").write_text(f"\ufeff{FACTS['cats']}\r\n", newline="")
    for other in (".hidden.md", "picture.png"):
        (notes / other).write_text("Not a note.")
    assert sorted(engine.index(notes, tmp_path / "corpus")) == expected
    for name in ("t[1].csv", "t.jsonl", "t.parquet"):
        rows = "SELECT 1 AS id, unnest(?) AS Title, unnest(?) AS text"
        duckdb.execute(f"COPY ({rows}) TO '{tmp_path / name}'", [list(FACTS), list(FACTS.values())])
        assert sorted(engine.index(tmp_path / name, tmp_path / "corpus")) == expected
    chosen = engine.index(tmp_path / "t.parquet", tmp_path / "corpus", columns=["id", "text"])
    assert chosen[0] == f"id: 1\ntext: {FACTS['cats']}"


def test_a_prefilled_corpus_serves_a_new_process(notes, tmp_path):
    options = ["--model", TINY, "--set", f"embedding_model={BERT}", "--set", "plus_attention=fast"]
    disk = ["--set", "kv_disk=10MB"]
    index = ["index", notes, "-o", tmp_path / "corpus", "--prefill", *options]
    assert "kv_disk" in failure(*index)
    assert "kv_disk must be 1MB" in failure(*index, "--set", "kv_disk=1KB")
    output(*index, *disk)
    query = g(
        cross(plus(retrieve(tmp_path / "corpus", "a")), user("Well?")), temperature=0, max_tokens=9
    )

    def run(*more, **how):
        return output("run", "-", *options, *more, stdin=json.dumps(query).encode(), **how)

    cold, warm = (json.loads(run("--format", "json", *more)) for more in ([], disk))
    assert warm["text"] == cold["text"]
    assert warm["stats"]["fresh_tokens"] < cold["stats"]["fresh_tokens"] - 80
    assert run("--explain", *disk, closing_line=False).count("on disk") == 3
    for task, spans in (("info", 3), ("clear", 0)):
        assert (
            json.loads(output("cache", task, "--format", "json", closing_line=False))["spans"]
            == spans
        )


def test_bad_sources_are_named_and_no_file_is_lost(notes, tmp_path):
    index = ["index", "--set", f"embedding_model={BERT}", "-o"]
    assert "not a corpus" in failure(*index, notes / "cats.md", notes)
    assert (notes / "cats.md").read_text() == FACTS["cats"]
    assert "No such file" in failure(*index, tmp_path / "corpus", tmp_path / "none.md")
    (tmp_path / "empty").mkdir()
    assert "no text" in failure(*index, tmp_path / "corpus", tmp_path / "empty")
    (notes / "old.txt").write_bytes("café".encode("utf-16"))
    assert "old.txt is not a text in UTF-8" in failure(*index, tmp_path / "corpus", notes)
    assert not (tmp_path / "corpus").exists()


def test_a_row_with_nothing_to_read_fails_alone():
    query = g(spanwise.augment("q", "name", param("text")), max_tokens=1)
    engine = spanwise.Engine(model=TINY, embedding_model=BERT, on_error="null")
    first, second = engine.prepare(query).run_many([{"text": "abc"}, {"text": " "}])
    assert first.error is None and "no message" in second.error


def test_what_is_not_indexed_is_said(tmp_path):
    index = ["index", tmp_path, "-o", tmp_path / ".corpus", "--set", f"embedding_model={BERT}"]
    for name in ("a.txt", "b.pdf", "c.PDF", ".hidden"):
        (tmp_path / name).write_text("Pears.")
    assert cli(*index).stderr.startswith("1 passage, 2 files skipped (.pdf), ")
    (tmp_path / "d.csv").write_text("A report,\nid,question\n1,Who pays?\n")
    assert "seems to be no header" in failure(*index)
    (tmp_path / "d.csv").write_text("id,text\n1," + " " * 3_000_000 + "Plums.\n")
    assert cli(*index).stderr.startswith("2 passages")
    (tmp_path / "e.jsonl").write_text('{"text": "a"}\n{"text": "b",}\n')
    assert "row 2 is not JSON" in failure(*index)
