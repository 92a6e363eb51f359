"""The manual's examples run, on tiny models, and its links lead somewhere."""

import os
import re
import shlex
import shutil

import pytest

import spanwise
from doors import ROOT, TINY, cli, stats

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EMBEDDER = str(ROOT / "tests/fixtures/models/bert")
TABLES = """
CREATE TABLE reviews AS SELECT i AS id, 'Review ' || i AS review, 2019 + i AS year, i % 2 AS product
  FROM range(4) r(i);
CREATE TABLE a AS SELECT id, product AS brand, review AS name, review AS description FROM reviews;
CREATE TABLE b AS FROM a;
COPY reviews TO 'reviews.csv';
COPY a TO 'ours.csv';
COPY b TO 'theirs.csv';
COPY (SELECT id, review AS abstract FROM reviews) TO 'papers.csv';
COPY (SELECT 'the plot' AS topic) TO 'topics.csv';
COPY (SELECT review AS text, review AS question FROM reviews) TO 'letters.csv';
"""


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return [code for kind, code in found if kind == language]


@pytest.fixture
def con(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with spanwise.connect(model=TINY, embedding_model=EMBEDDER, on_error="null") as connection:
        yield connection.execute(TABLES)


@pytest.mark.parametrize("query", [code for page in PAGES for code in blocks(page, "sql")])
def test_sql(con, query):
    con.sql(query).fetchall()
    assert stats(con)["model_calls"] > 0


@pytest.mark.parametrize(
    "name", ["README.md", "docs/tasks.md", "docs/retrieval.md", "docs/span-queries.md"]
)
def test_commands(con, tmp_path, name):
    shutil.copytree(ROOT / "examples", "examples")
    os.mkdir("notes")
    for file in ("notes/boiler.txt", "manual.md"):
        (tmp_path / file).write_text(f"The boiler of {file} is serviced in May.")
    for file in ("tickets.csv", "questions.csv"):
        shutil.copy("letters.csv", file)
    (tmp_path / "ask.span").write_text(blocks(ROOT / "docs/retrieval.md", "")[0])
    models = ["--model", TINY, "--set", f"embedding_model={EMBEDDER}"]
    assert cli("index", "notes", "-o", "notes.corpus", *models).returncode == 0
    script = "".join(blocks(ROOT / name, "sh") + blocks(ROOT / name, "console"))
    commands = re.findall(r'^(?:\$ )?spanwise ((?:"[^"]*"|[^"\n])*)', script, re.M)
    assert len(commands) >= 2
    for command in commands:
        if command.startswith("serve"):
            continue
        done = cli(*shlex.split(command, comments=True), *models)
        assert done.returncode == 0, (command, done.stderr)


def test_links():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}

    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors(target), (page.name, link)
