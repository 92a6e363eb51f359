"""Tables in files, with each value as the text that the file has. DuckDB reads them."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import duckdb

from spanwise._core import Error
from spanwise.sql import connect

Cells = tuple[str | None, ...]
Row = dict[str, str | None]

_MOST_LINE_BYTES = 16_000_000


def _query(file: Path, select: str, reader: str, *options: str) -> tuple[list[str], list[Cells]]:
    # DuckDB takes a name for a pattern.
    pattern = "".join(f"[{c}]" if c in "*?[" else c for c in str(file.absolute()))
    source = f"{reader}({', '.join(['$1', 'hive_partitioning = false', *options])})"
    try:
        with connect() as con:
            found = con.execute(f"SELECT {select} FROM {source}", [pattern])
            return [str(column[0]) for column in found.description or []], found.fetchall()
    except duckdb.Error as error:
        cause = re.sub(r"^\w+( \w+)? Error: ", "", str(error))
        if "Maximum line size" in cause:
            cause = f"a row has more than {_MOST_LINE_BYTES:,} bytes"
        elif "when sniffing" in cause:
            cause = "its lines differ in their ends or their number of fields, or have stray quotes"
        # No option of DuckDB's can be given here.
        cause = re.split(r", or use read_csv| If those lines|\nLINE|\nPossible", cause)[0]
        raise Error(f"Cannot read {file}: {' '.join(cause.split()).rstrip('.')}.") from None


def _read_csv(file: Path) -> tuple[list[str], list[Cells]]:
    """Left to guess, DuckDB finds comments and other quotes in ordinary text."""
    options = [
        "header = true",
        "all_varchar = true",
        "comment = ''",
        "quote = '\"'",
        "escape = '\"'",
        f"max_line_size = {_MOST_LINE_BYTES}",
        f"buffer_size = {2 * _MOST_LINE_BYTES}",
    ]
    if file.suffix.lower() == ".tsv":
        options.append("delim = '\t'")
    columns, rows = _query(file, "*", "read_csv", *options)
    if len(columns) == 1 and re.search(r"[,;\t]", columns[0]):
        raise Error(
            f"Cannot read {file}: some lines have other fields than {columns[0]!r}. Its first line "
            "must be the header, and a cell that holds the separator must be in quotes."
        )
    return columns, [row for row in rows if any(cell and cell.strip() for cell in row)]


def _read_json(file: Path) -> tuple[list[str], list[Cells]]:
    """Each object on its own, since a type for a whole column would rewrite its values."""

    def text(value: object) -> str | None:
        return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)

    objects = []
    for number, (raw,) in enumerate(_query(file, "json", "read_json_objects")[1], 1):
        try:
            objects.append(json.loads(str(raw)))
        except json.JSONDecodeError as error:
            raise Error(f"Cannot read {file}: row {number:,} is not JSON. {error.msg}.") from None
    if not all(isinstance(found, dict) for found in objects):
        raise Error(f"Cannot read {file}: each row must be a JSON object.")
    columns = list(dict.fromkeys(key for found in objects for key in found))
    return columns, [tuple(text(found.get(key)) for key in columns) for found in objects]


def _read_parquet(file: Path) -> tuple[list[str], list[Cells]]:
    return _query(file, "COLUMNS(*)::VARCHAR", "read_parquet")


READERS = {
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}


def folded(name: str) -> str:
    return name.strip().casefold()


def read(file: Path, choose: Callable[[list[str]], list[str]]) -> list[Row]:
    """`choose` gets the columns' names, and gives those wanted, in any letter case."""
    if file.suffix.lower() not in READERS:
        raise Error(f"The name of a table must end in {', '.join(READERS)}, unlike {file}.")
    if file.stat().st_size == 0:
        raise Error(f"{file} is empty.")
    columns, rows = READERS[file.suffix.lower()](file)
    places = {folded(name): place for place, name in reversed(list(enumerate(columns)))}
    wanted = choose(columns)
    for name in wanted:
        if folded(name) not in places:
            raise Error(
                f"{file} has no column {name!r}; it was read with the columns {columns}. In a CSV "
                "file, the first line must be the header, and each line must have as many fields."
            )
    return [{name: row[places[folded(name)]] for name in wanted} for row in rows]
