"""Writes a query's result. DuckDB turns every value into text, so nothing is rounded or cut.

Each writer takes a relation and a path, and returns the number of rows.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

import duckdb

Writer = Callable[[duckdb.DuckDBPyRelation, Path], int]

_AS_TEXT = "COLUMNS(*)::VARCHAR"
_STRING_OR_NOT_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|(NaN|-?Infinity)')


def _rows(result: duckdb.DuckDBPyRelation, projection: str) -> Iterator[tuple[str | None, ...]]:
    return result.select(projection).iter_rows()


def _write(path: Path, rows: Iterable[str], head: str = "", tail: str = "") -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(head)
        for row in rows:
            file.write(row)
            count += 1
        file.write(tail)
    return count


def _csv_line(cells: Iterable[str | None]) -> str:
    def field(cell: str | None) -> str:
        if cell is None:
            return ""
        return cell if re.fullmatch(r'[^",\r\n]+', cell) else '"' + cell.replace('"', '""') + '"'

    return ",".join(map(field, cells)) + "\n"


def write_csv(result: duckdb.DuckDBPyRelation, path: Path) -> int:
    return _write(path, map(_csv_line, _rows(result, _AS_TEXT)), _csv_line(result.columns))


def _objects(result: duckdb.DuckDBPyRelation) -> Iterator[str]:
    for (row,) in _rows(result, "to_json(struct_pack(*COLUMNS(*)))"):
        # JSON has no NaN or Infinity, which DuckDB writes bare.
        yield _STRING_OR_NOT_FINITE.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], str(row))


def write_json(result: duckdb.DuckDBPyRelation, path: Path) -> int:
    rows = (",\n " + row if i else row for i, row in enumerate(_objects(result)))
    return _write(path, rows, "[", "]\n")


def write_json_lines(result: duckdb.DuckDBPyRelation, path: Path) -> int:
    return _write(path, (row + "\n" for row in _objects(result)))


def write_parquet(result: duckdb.DuckDBPyRelation, path: Path) -> int:
    result.write_parquet(str(path))
    with duckdb.connect() as con:
        return int(con.read_parquet(str(path)).count("*").fetchall()[0][0])


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def _cell_lines(cell: str | None) -> list[str]:
    text = "NULL" if cell is None else cell.replace("\r\n", "\n")
    # A control character in the data must not reach the terminal.
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], text).split("\n")


def write_table(result: duckdb.DuckDBPyRelation, path: Path) -> int:
    rows = list(_rows(result, _AS_TEXT))
    if result.columns == ["explain_key", "explain_value"]:
        return _write(path, (f"{plan}\n" for _, plan in rows))
    table = [[_cell_lines(cell) for cell in row] for row in [tuple(result.columns), *rows]]
    columns = zip(*table, strict=True)
    widths = [max(_width(line) for cell in column for line in cell) for column in columns]

    def draw(row: list[list[str]]) -> str:
        text = ""
        for lines in zip_longest(*row, fillvalue=""):
            # Past a terminal's width, padding lines nothing up.
            padding = (min(w, 200) - _width(line) for line, w in zip(lines, widths, strict=True))
            text += " | ".join(line + " " * n for line, n in zip(lines, padding, strict=True))
            text = text.rstrip(" ") + "\n"
        return text

    rule = "-+-".join("-" * min(width, 200) for width in widths) + "\n"
    return _write(path, map(draw, table[1:]), draw(table[0]) + rule)


BY_FORMAT: dict[str, Writer] = {"table": write_table, "csv": write_csv, "json": write_json}
BY_EXTENSION: dict[str, Writer] = {
    ".csv": write_csv,
    ".json": write_json,
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
    ".parquet": write_parquet,
}
