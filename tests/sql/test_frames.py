"""Tables from and to pandas, Polars and Arrow."""

import duckdb
import pandas
import polars
import pyarrow
import pytest

import spanwise
from doors import TINY, one

ROWS = {"id": [7, 3, 9, 5], "text": ["pear", None, "stone", "a long wall"]}
QUERY = """SELECT id, AI.SCORE(PROMPT('Is {0} like {1}?', text, other)) AS score
    FROM frame JOIN (VALUES ('it')) v(other)
    ON AI.IF(PROMPT('{0} {1}', text, other), threshold => 0)
    ORDER BY id"""


def filtered_pandas(rows):
    return pandas.DataFrame({"id": [0, *rows["id"]], "text": ["x", *rows["text"]]}).query("id > 0")


def one_shot_arrow(rows):
    return pyarrow.table(rows).to_reader()


@pytest.mark.parametrize("make", [filtered_pandas, polars.DataFrame, pyarrow.table, one_shot_arrow])
def test_each_answer_lands_on_its_row(make):
    with spanwise.connect(model=TINY) as con:
        ask = "SELECT AI.SCORE(PROMPT('Is {0} like {1}?', ?, 'it'))"
        expected = {i: one(con, ask, t) for i, t in sorted(zip(*ROWS.values(), strict=True)) if t}
        results = []
        for fetch in ("df", "pl", "to_arrow_table"):
            con.register("frame", make(ROWS))
            results.append(getattr(con.sql(QUERY), fetch)())
    for result in results:
        table = pyarrow.table(result).to_pydict()
        assert dict(zip(table["id"], table["score"], strict=True)) == expected


def test_the_model_starts_before_most_rows_are_read():
    def batches():
        for first in range(0, 1_000_000, 2000):
            read.append(first)
            yield pyarrow.record_batch([range(first, first + 2000)], schema)

    read, schema = [], pyarrow.schema({"n": pyarrow.int64()})
    with spanwise.connect(model=TINY, device="null", token_budget=1000) as con:
        con.execute("SET threads = 2")
        con.register("frame", pyarrow.RecordBatchReader.from_batches(schema, batches()))
        with pytest.raises(duckdb.Error, match="token_budget"):
            con.sql("SELECT count(*) FROM frame WHERE AI.IF('Row ' || n)").fetchall()
        assert 0 < len(read) < 100
