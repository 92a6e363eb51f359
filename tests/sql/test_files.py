"""Runs each .test file in this folder, on one connection to a tiny random model.

A file is records between blank lines. A record is SQL, then perhaps a line `----` and what is
expected: rows, with `|` between the columns, and figures; or `error: TEXT`. A figure is `calls`,
`tokens` (fresh ones) or `regret`, a colon, and a number or a range `LEAST..MOST`. A record with
figures starts on a new engine. Lines that open with `#` are comments.
"""

import re
from pathlib import Path

import duckdb
import pytest

import spanwise
from doors import TINY, one, stats

FIGURES = {"calls": "model_calls", "tokens": "fresh_tokens", "regret": "regret_tokens"}
FIGURE = re.compile(rf"(?m)^({'|'.join(FIGURES)}): (\d+)(?:\.\.(\d+))?$")
FILES = sorted(Path(__file__).parent.glob("*.test"))


def run_file(path, optimizer):
    text = re.sub(r"(?m)^#.*\n", "", path.read_text(encoding="utf-8"))
    with spanwise.connect(model=TINY, kv_memory="10MB") as con:
        con.execute(f"PRAGMA {optimizer}_optimizer")
        for record in text.strip().split("\n\n"):
            sql, divider, expected = record.partition("\n----")
            lines = FIGURE.sub("", expected).strip().splitlines()
            if lines and lines[0].startswith("error: "):
                with pytest.raises(duckdb.Error, match=re.escape(lines[0][len("error: ") :])):
                    con.execute(sql).fetchall()
                continue
            if figures := FIGURE.findall(expected):
                # Any change of this setting gives another engine.
                memory = int(one(con, "SELECT current_setting('spanwise_kv_memory')"))
                con.execute(f"SET spanwise_kv_memory = {memory + 1}")
            before = stats(con, total=True)
            rows = con.sql(sql).project("COLUMNS(*)::VARCHAR").fetchall()
            after = stats(con, total=True)
            if divider:
                found = ["|".join("NULL" if v is None else v for v in row) for row in rows]
                assert found == lines, sql
            for name, least, most in figures:
                count = after[FIGURES[name]] - before[FIGURES[name]]
                assert int(least) <= count <= int(most or least), f"{name} of {sql}"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_file(path):
    run_file(path, "enable")


@pytest.mark.parametrize("name", ["names", "options", "prompts", "statements"])
def test_file_without_the_optimizer(name):
    run_file(Path(__file__).with_name(f"{name}.test"), "disable")
