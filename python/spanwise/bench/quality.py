"""How faithful int8 is, and how often AI.IF is right."""

from collections.abc import Iterator
from statistics import mean

import spanwise
from spanwise import _core
from spanwise._core import Error
from spanwise.bench import tasks
from spanwise.bench.setup import Setup

_CONTEXT = 512


def fidelity(setup: Setup) -> Iterator[dict[str, str]]:
    """The mean KL divergence from f32, over the second half of each 512 tokens of a text."""
    exact, engine, peer = setup.engine(precision="f32"), setup.engine(), setup.peer()
    size = _CONTEXT * setup.scaled(4)
    for name, file, column in (
        ("IMDB", "imdb/reviews.csv", "review"),
        ("Wikipedia", "nq_open/passages.jsonl", "text"),
    ):
        rows = tasks.read_rows(setup.data_path(file))[: size // 20]
        # llama.cpp's tokenizer departs from the model's own on some other characters.
        text = "\n".join(" ".join(row[column].split()) for row in rows if row[column].isascii())
        tokens = engine.tokenize(text)[:size]
        if len(tokens) < size:
            raise Error(f"{file} has too little text for this --scale.")
        contexts = (tokens[at : at + _CONTEXT] for at in range(0, size, _CONTEXT))
        ours = mean(_core.mean_divergence(exact, engine, context) for context in contexts)
        theirs = peer and peer.divergence(text, tokens, _CONTEXT)
        yield {
            "Model": setup.label,
            "Text": name,
            "Mean KL": f"{ours:.5f}",
            "llama.cpp": f"{theirs:.5f}" if theirs else "not run",
            "Ratio": f"{ours / theirs:.2f}" if theirs else "",
        }


def accuracy(setup: Setup) -> Iterator[dict[str, str]]:
    """On rows that played no part in choosing the wording."""
    with spanwise.connect(**setup.settings) as con:
        for task in tasks.TASKS:
            rows = task.rows(setup.data_path(), setup.scaled(100), held_out=True)
            columns = [list(column) for column in zip(*(values for values, _ in rows), strict=True)]
            values = ", ".join(f"unnest(${i + 2})" for i in range(len(columns)))
            query = f"SELECT AI.SCORE(PROMPT($1, {values}))"
            scores = [
                score for (score,) in con.execute(query, [task.template, *columns]).fetchall()
            ]
            answers = [answer for _, answer in rows]
            yield {
                "Model": setup.label,
                "Task": task.name,
                "Prompt": f"`{task.template}`",
                "Rows": str(len(rows)),
                "Accuracy": f"{tasks.accuracy(scores, answers, 0.5):.2f}",
                "AUC": f"{tasks.auc(scores, answers):.2f}",
            }
