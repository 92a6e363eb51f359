"""Compares wordings of a yes-or-no question, on the rows of each task that are not held out.

Usage: compare_wordings.py DATA_FOLDER MODEL [ROWS [WORDING…]]
Each cell is accuracy / accuracy with the bias correction / AUC. The correction subtracts the
log-odds that the same question gets when every value is "N/A".
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean

import spanwise
from spanwise.bench.tasks import TASKS, accuracy, auc


@dataclass(frozen=True)
class Wording:
    name: str
    turn: str
    system: str | None = None
    partner: str = "{}"
    yes: tuple[str, ...] = ("Yes", "yes")
    no: tuple[str, ...] = ("No", "no")
    # Whether the user's turn is closed and the assistant's opened, which each pair pays for.
    has_cue: bool = True


FIRST = "DOCUMENT:\n{document}\n\nAnswer Yes or No. {question}"
LAST = "DOCUMENT:\n{document}\n\n{question} Answer Yes or No."
WORDINGS = [
    Wording("Instruction last", LAST),
    Wording("Instruction first", FIRST),
    Wording("Last, partner in quotes", LAST, partner='"{}"'),
    Wording("First, partner in quotes", FIRST, partner='"{}"'),
    Wording(
        "TRUE or FALSE",
        "DOCUMENT:\n{document}\n\nEvaluate TRUE or FALSE for the following question: {question}"
        "\nANSWER:",
        yes=("TRUE", "True"),
        no=("FALSE", "False"),
    ),
    Wording(
        "Instruction as system message",
        "DOCUMENT:\n{document}\n\n{question}",
        system="Read the document, then answer the question about it with Yes or No.",
    ),
    *(
        Wording(name, FIRST + end, None, '"{}"', (" Yes", " yes"), (" No", " no"), has_cue=False)
        for name, end in (("No cue", ""), ("A word as the cue", " Answer:"))
    ),
]


@cache
def cue_tokens(engine: spanwise.Engine) -> int:
    ends = [engine.chat_prompt([{"role": "user", "content": text}])[1][::-1] for text in "ab"]
    return [a == b for a, b in zip(*ends, strict=True)].index(False)


def log_odds(
    engine: spanwise.Engine, wording: Wording, template: str, values: tuple[str, ...]
) -> float:
    partners = map(wording.partner.format, values[1:])
    question = template.removesuffix(" {0}").format("the document above", *partners)
    chat = [{"role": "system", "content": wording.system}] if wording.system else []
    turn = wording.turn.format(document=values[0], question=question)
    tokens = engine.chat_prompt([*chat, {"role": "user", "content": turn}])[1]
    logits = engine.logits(tokens if wording.has_cue else tokens[: -cue_tokens(engine)])
    yes, no = (
        math.log(sum(math.exp(logits[engine.tokenize(word)[0]]) for word in words))
        for words in (wording.yes, wording.no)
    )
    return yes - no


def main(data: str, model: str, count: str = "80", *names: str) -> None:
    print("| Wording |", " | ".join(task.name for task in TASKS), "| Mean |")
    with spanwise.Engine(model=model) as engine, ThreadPoolExecutor(16) as pool:
        for wording in (w for w in WORDINGS if w.name in names or not names):
            cells = []
            for task in TASKS:
                rows = task.rows(Path(data), int(count), held_out=False)
                ask = partial(log_odds, engine, wording, task.template)
                scores = list(pool.map(ask, [values for values, _ in rows]))
                answers = [answer for _, answer in rows]
                bias = ask(("N/A", "N/A"))
                plain, corrected = (accuracy(scores, answers, cut) for cut in (0, bias))
                cells.append((plain, corrected, auc(scores, answers)))
            cells.append(tuple(map(mean, zip(*cells, strict=True))))
            shown = (" / ".join(f"{figure:.3f}" for figure in cell) for cell in cells)
            print("|", wording.name, "|", " | ".join(shown), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
