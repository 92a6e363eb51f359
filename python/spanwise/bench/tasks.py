"""Yes-or-no tasks with known answers, made from public data sets. Half of the answers are yes."""

import csv
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

Row = dict[str, str]
# The values of a question whose answer is yes, and of one whose answer is no.
Contrast = tuple[tuple[str, ...], tuple[str, ...]]


@dataclass(frozen=True)
class Task:
    name: str
    template: str
    contrasts: Callable[[Path], Iterator[Contrast]]

    def rows(self, data: Path, count: int, *, held_out: bool) -> list[tuple[tuple[str, ...], bool]]:
        """Values and their answer. The wording was chosen on the rows that are not held out."""
        contrasts = islice(self.contrasts(data), int(held_out), count, 2)
        return [row for yes, no in contrasts for row in ((yes, True), (no, False))]


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def _liked(data: Path) -> Iterator[Contrast]:
    reviews = [r for r in read_rows(data / "imdb/reviews.csv") if len(r["review"].split()) <= 130]
    liked = [(r["review"],) for r in reviews if r["sentiment"] == "positive"]
    return zip(liked, [(r["review"],) for r in reviews if r["sentiment"] != "positive"])  # noqa: B905


def _disliked(data: Path) -> Iterator[Contrast]:
    return ((no, yes) for yes, no in _liked(data))


def _products(data: Path) -> Iterator[Contrast]:
    """Against a product of the same brand, where there is one."""
    abt, buy = (
        {r["id"]: r["name"] for r in read_rows(data / f"abt_buy/{shop}.csv")}
        for shop in ("abt", "buy")
    )
    pairs = [(r["abt_id"], r["buy_id"]) for r in read_rows(data / "abt_buy/pairs.csv")]
    choose, known = random.Random(1).choice, set(pairs)
    for left, right in pairs:
        others = [name for key, name in buy.items() if (left, key) not in known]
        brand = abt[left].split()[0].lower()
        other = choose([name for name in others if name.lower().startswith(brand)] or others)
        yield (abt[left], buy[right]), (abt[left], other)


def _reactions(data: Path) -> Iterator[Contrast]:
    terms = {r["id"]: r["term"] for r in read_rows(data / "bc5cdr/terms.csv")}
    caused = {r["document_id"]: r["term_id"] for r in read_rows(data / "bc5cdr/pairs.csv")}
    named = {(r["document_id"], r["term_id"]) for r in read_rows(data / "bc5cdr/mentions.csv")}
    choose = random.Random(1).choice
    for row in read_rows(data / "bc5cdr/documents.csv"):
        if row["id"] in caused:
            text = f"{row['title']} {row['abstract']}"
            other = choose([term for key, term in terms.items() if (row["id"], key) not in named])
            yield (text, terms[caused[row["id"]]]), (text, other)


def _intents(data: Path) -> Iterator[Contrast]:
    labels = {r["label"]: r["label_text"] for r in read_rows(data / "banking77/labels.csv")}
    choose = random.Random(1).choice
    for row in read_rows(data / "banking77/queries.csv"):
        other = choose([text for label, text in labels.items() if label != row["label"]])
        yield (row["text"], labels[row["label"]]), (row["text"], other)


def _passages(data: Path) -> Iterator[Contrast]:
    passages = {
        r["id"]: f"{r['title']}: {r['text']}" for r in read_rows(data / "nq_open/passages.jsonl")
    }
    questions = read_rows(data / "nq_open/questions.jsonl")
    for row, other in zip(questions, reversed(questions), strict=True):
        text = passages[row["gold_passage_ids"][0]]
        yield (text, row["question"]), (text, other["question"])


TASKS = [
    Task("IMDB, liked", "Did the reviewer like the movie? {0}", _liked),
    Task("IMDB, negative", "Is {0} a negative review?", _disliked),
    Task("Abt-Buy", "Is {0} the same product as {1}?", _products),
    Task("BC5CDR", "Does {0} report {1}?", _reactions),
    Task("Banking77", "Is {0} about {1}?", _intents),
    Task("NQ", "Does {0} answer the question: {1}?", _passages),
]


def accuracy(scores: list[float], answers: list[bool], threshold: float) -> float:
    return sum((s > threshold) == a for s, a in zip(scores, answers, strict=True)) / len(scores)


def auc(scores: list[float], answers: list[bool]) -> float:
    """How often a yes scores above a no."""
    yes, no = ([s for s, a in zip(scores, answers, strict=True) if a == b] for b in (True, False))
    return sum((y > n) + (y == n) / 2 for y in yes for n in no) / (len(yes) * len(no))
