"""Compares spanwise's tokenizer with `tokenizers`, id for id, for every family's pipeline.

The texts are those in a folder, generated Unicode, and every code point. Takes several minutes.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import spanwise
from fixtures import pipelines, texts


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def texts_in(folder: Path) -> Iterator[str]:
    """Each cell of a CSV file, each string of a JSON Lines file, and each other file whole."""
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".csv":
                yield from strings_in(list(csv.reader(file)))
            elif path.suffix == ".jsonl":
                yield from strings_in([json.loads(line) for line in file])
            else:
                yield file.read()


def agrees(label: str, model: Path, strings: Iterable[str]) -> bool:
    engine = spanwise.Engine(model=str(model))
    oracle = texts.plain_tokenizer(model)
    count = tokens = wrong = 0
    for text in strings:
        expected = oracle.encode(text, add_special_tokens=False).ids
        count += 1
        tokens += len(expected)
        if engine.tokenize(text) != expected:
            wrong += 1
            if wrong <= 3:
                print(f"  differs: {text[:200]!a}")
    print(f"{label}: {count:,} texts, {tokens:,} tokens, {wrong:,} texts differ", flush=True)
    return count > 0 and wrong == 0


def trained_model(family: str, strings: list[str], folder: Path) -> Path:
    """The family's pipeline with a vocabulary of 16,000 tokens, learned from `strings`."""
    pipeline = pipelines.PIPELINES[family]
    config = json.loads((pipelines.FIXTURES / "models" / family / "config.json").read_bytes())
    folder.mkdir()
    pipelines.write_json(folder / "config.json", config | {"vocab_size": 16_384})
    pipelines.save(pipeline, pipelines.train(pipeline, strings, 16_000), folder)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_folder", type=Path)
    parser.add_argument("--family", action="append", choices=pipelines.PIPELINES)
    arguments = parser.parse_args()
    csv.field_size_limit(sys.maxsize)
    data = sorted(set(texts_in(arguments.data_folder)))
    generator = random.Random(0)
    generated = [*texts.AWKWARD, *(texts.random_text(generator) for _ in range(50_000))]

    results = []
    for family in arguments.family or pipelines.PIPELINES:
        with tempfile.TemporaryDirectory() as scratch:
            if name := texts.REAL_MODELS.get(family):
                model = texts.download(name)
            else:
                name = f"{family} (vocabulary trained here)"
                model = trained_model(family, data[::4] + generated[::4], Path(scratch, "trained"))
            results.append(agrees(f"{name}, data", model, data))
            results.append(agrees(f"{name}, generated", model, generated))
            probe = texts.probe_model(family, Path(scratch, "probe"))
            blocks = (texts.probe_text(range(at, at + 256)) for at in range(0, 0x110000, 256))
            results.append(agrees(f"{family}, every code point", probe, blocks))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
