"""Runs each .test file in this folder, on one connection to a tiny random model.

A file is records between blank lines. A record is SQL, then perhaps a line `----` and what is
expected: rows, with `|` between the columns; `calls: N` for the record's model calls; or
`error: TEXT`. Lines that open with `#` are comments.
"""

import re
from pathlib import Path

import duckdb
import pytest

import spanwise
from doors import TINY, one

TOTAL_CALLS = "SELECT model_calls FROM spanwise_stats(total => true)"


@pytest.mark.parametrize("optimizer", ["enable", "disable"])
@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.test")), ids=lambda p: p.stem)
def test_file(path, optimizer):
    text = re.sub(r"(?m)^#.*\n", "", path.read_text(encoding="utf-8"))
    with spanwise.connect(model=TINY) as con:
        con.execute(f"PRAGMA {optimizer}_optimizer")
        for record in text.strip().split("\n\n"):
            sql, divider, expected = record.partition("\n----")
            lines = expected.strip().splitlines()
            if lines and lines[0].startswith("error: "):
                with pytest.raises(duckdb.Error, match=re.escape(lines[0][len("error: ") :])):
                    con.execute(sql).fetchall()
                continue
            before = one(con, TOTAL_CALLS)
            rows = con.sql(sql).project("COLUMNS(*)::VARCHAR").fetchall()
            if lines and lines[-1].startswith("calls: "):
                calls = int(lines.pop()[len("calls: ") :])
                assert one(con, TOTAL_CALLS) - before == calls, sql
            if divider:
                found = ["|".join("NULL" if v is None else v for v in row) for row in rows]
                assert found == lines, sql
