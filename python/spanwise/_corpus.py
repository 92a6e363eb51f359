"""Finds the documents of a corpus in files and folders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from spanwise import _core, _tables
from spanwise._core import Error

PathLike = str | os.PathLike[str]
Sources = PathLike | Iterable[PathLike]

_ENDINGS = (".txt", ".md", ".markdown", *_tables.READERS)


def find(sources: Sources) -> tuple[list[Path], list[Path]]:
    """The files to read, and those in the folders that are of no kind that is read."""
    read: list[Path] = []
    skipped: list[Path] = []
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not source.is_dir():
            read.append(source)
            continue
        for file in sorted(source.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(source).parts)
            if not is_hidden and file.is_file():
                (read if file.suffix.lower() in _ENDINGS else skipped).append(file)
    return read, skipped


def _usual_columns(file: Path, columns: list[str]) -> list[str]:
    names = set(map(_tables.folded, columns))
    if "text" in names:
        return [name for name in ("title", "text") if name in names]
    # This is what DuckDB calls a column with no name. The first is often just the rows' numbers.
    if any(re.fullmatch(r"column\d+", name) for name in columns[1:]):
        raise Error(
            f"{file} was read with the columns {columns}, so its first line seems to be no header. "
            "Remove the lines above the header, or choose the columns to index."
        )
    return columns


def _documents(file: Path, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Titles and texts."""
    if file.suffix.lower() in _tables.READERS:
        for row in _tables.read(file, lambda found: list(columns) or _usual_columns(file, found)):
            title = row.pop("title", None) if len(row) > 1 else None
            lines = (v if len(row) == 1 else f"{name}: {v}" for name, v in row.items() if v)
            yield title or "", "\n".join(lines)
        return
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Error(f"{file} is not a text in UTF-8. Save it as one.")
    if text.strip():
        yield os.fsencode(file.stem).decode(errors="replace"), text


def write(
    engine: _core.Engine,
    sources: Sources,
    file: PathLike,
    columns: Sequence[str],
    passage_tokens: int,
) -> list[str]:
    if isinstance(columns, str):
        raise Error("columns takes a list of names.")
    if not 16 <= passage_tokens <= 100_000:
        raise Error("A passage must have room for at least 16 tokens, and at most 100,000.")
    target = Path(file).resolve()
    try:
        if target.exists() and not target.is_file():
            raise Error(f"{target} is there already, and is not a file.")
        if target.exists() and target.stat().st_size > 0:
            with target.open("rb") as old:
                if not old.read(16).startswith(b"spanwise corpus"):
                    raise Error(f"{target} is there already, and is not a corpus to replace.")
        files, _ = find(sources)
        documents = [document for found in files for document in _documents(found, columns)]
    except OSError as error:
        raise Error(f"{error.filename}: {error.strerror}.") from None
    if not documents:
        endings = ", ".join(_ENDINGS)
        raise Error(f"There is no text to index. A folder's files must end in {endings}.")
    return _core.index(engine, documents, target, passage_tokens)
