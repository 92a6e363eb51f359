"""Time to the first token of span queries, and the tokens that a bulk of them needs."""

import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil
from pathlib import Path
from statistics import median

import spanwise
from spanwise.bench import commands, passages, peer_server, plots
from spanwise.bench.passages import INSTRUCTION, Question
from spanwise.bench.setup import Setup
from spanwise.bench.tasks import read_rows
from spanwise.query import Node, assistant, cross, g, monad, param, plus, repeat, retrieve, user

Row = dict[str, str]
# By mode, or by the peer's name.
Seconds = dict[str, float]

_MODES = ("full", "balanced", "fast")
_COUNTS = (2, 4, 8, 16)


def _engine(setup: Setup, **changes: object) -> spanwise.Engine:
    engine = spanwise.Engine(**(setup.settings | changes))
    engine.run(g(user("Ready?"), max_tokens=1))
    return engine


def _row(case: str, seconds: Seconds) -> Row:
    full = seconds["full"]
    return {
        "Case": case,
        "llama.cpp": f"{seconds['llama.cpp']:.2f}" if "llama.cpp" in seconds else "not run",
        "`full`": f"{full:.2f}",
        **{f"`{m}`": f"{seconds[m]:.3f} ({full / seconds[m]:.1f}×)" for m in _MODES[1:]},  # noqa: RUF001
    }


class _Retrieval:
    """Every mode gets the same queries, each with its own question and its own draw of the pool."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._chance = setup, random.Random(1)
        self._text = spanwise.Engine(**setup.settings)
        pool = passages.long_documents(setup.data_path("nq_open"), 32, self._text.tokenize)
        self._pool = list(pool)
        self._questions = [question for asked in pool.values() for question in asked]

    def draw(self, documents: int) -> Question:
        question = self._chance.choice(self._questions)
        self._questions = [q for q in self._questions if q is not question] or [question]
        return replace(question, documents=self._chance.sample(self._pool, documents))

    def draws(self, documents: int) -> list[Question]:
        return [self.draw(documents) for _ in range(self._setup.scaled(3))]

    def warmed(self, **changes: object) -> spanwise.Engine:
        engine = _engine(self._setup, **changes)
        engine.run(monad(plus(*map(user, self._pool))), plus_attention="fast")
        return engine

    @staticmethod
    def first_token(
        engine: spanwise.Engine, question: Question, mode: str, history: Sequence[Node] = ()
    ) -> float:
        query = question.over(*history, question.spans, max_tokens=1)
        return engine.run(query, plus_attention=mode).stats["first_token_seconds"]

    def fresh(self, question: Question, mode: str) -> float:
        with _engine(self._setup) as engine:
            return self.first_token(engine, question, mode)

    def in_new_process(self, question: Question, mode: str, changes: dict[str, str]) -> float:
        settings = self._setup.settings | changes | {"plus_attention": mode}
        query = json.dumps(question.over(question.spans, max_tokens=1))
        return commands.run(settings, "run", "-", stdin=query).stats["first_token_seconds"]

    def by_peer(self, questions: Sequence[Question]) -> list[Seconds]:
        peer = self._setup.peer()
        if not peer:
            return [{} for _ in questions]
        prompts = []
        for question in questions:
            nodes = [INSTRUCTION, *map(user, question.documents), question.message]
            messages = [{"role": k, "content": str(v)} for node in nodes for k, v in node.items()]
            prompts.append(self._text.chat_prompt(messages)[0])
        return [{"llama.cpp": seconds} for seconds in peer_server.first_tokens(peer, prompts)]

    def fourth_turn(self, engine: spanwise.Engine) -> Seconds:
        """The history has the earlier questions and answers. Each turn has its own documents."""
        times: dict[str, list[float]] = {mode: [] for mode in _MODES}
        for question, mode in product(self.draws(16), _MODES):
            history: list[Node] = []
            for earlier in (self.draw(2) for _ in range(3)):
                reply = engine.run(earlier.over(*history, earlier.spans)).text
                history += [earlier.message, assistant(reply)]
            times[mode].append(self.first_token(engine, question, mode, history))
        return {mode: median(seconds) for mode, seconds in times.items()}


def first_token(setup: Setup) -> Iterator[Row]:
    rag = _Retrieval(setup)
    cold: dict[int, Seconds] = {}
    for count in _COUNTS:
        question = rag.draw(count)
        cold[count] = {mode: rag.fresh(question, mode) for mode in _MODES}
        yield _row(f"{count} documents, none cached", cold[count])

    cached: dict[int, Seconds] = {}
    draws = {count: rag.draws(count) for count in _COUNTS}
    by_peer = rag.by_peer([asked[0] for asked in draws.values()])
    with tempfile.TemporaryDirectory() as folder:
        disk = {"kv_disk": "20GB", "cache_dir": folder}
        rag.warmed(**disk).close()
        with rag.warmed() as engine:
            for (count, asked), peer in zip(draws.items(), by_peer, strict=True):
                ours = {m: median(rag.first_token(engine, q, m) for q in asked) for m in _MODES}
                cached[count] = ours | peer
                yield _row(f"{count} documents, all cached", cached[count])
            yield _row("16 cached, at the fourth turn", rag.fourth_turn(engine))
        stored = {m: median(rag.in_new_process(q, m, disk) for q in draws[16]) for m in _MODES[1:]}
        yield _row("16 on disk, in a new process", stored | {"full": cold[16]["full"]})
    if setup.output:
        plots.first_token(cold, cached, setup.output / "first-token.svg")


def _judge_times(
    setup: Setup, mode: str, shape: tuple[int, int], runs: int
) -> list[tuple[float, float]]:
    """For each run, the seconds from the last candidate's end, and from the start."""
    count, tokens = shape
    times = []
    with _engine(setup, plus_attention=mode) as engine:
        for seed in range(runs):
            draft = g(
                user("Write a long story about a lighthouse."), max_tokens=tokens, temperature=0.8
            )
            prompt = cross(plus(repeat(count, draft)), user("Which of these stories is the best?"))
            stats = engine.run(g(prompt, max_tokens=1, seed=seed)).stats
            total = stats["first_token_seconds"]
            times.append((total - stats["inputs_ready_seconds"], total))
    return times


def judge(setup: Setup) -> Iterator[Row]:
    for shape, runs, name, share in (((24, 100), 3, "median", 0.5), ((4, 25), 100, "p99", 0.99)):
        runs = setup.scaled(runs)
        times = {mode: _judge_times(setup, mode, shape, runs) for mode in _MODES}
        for index, clock in enumerate(("from the last candidate's end", "in all")):
            rank = ceil(share * runs) - 1
            seconds = {m: sorted(run[index] for run in ran)[rank] for m, ran in times.items()}
            row = _row(f"{shape[0]} candidates of {shape[1]} tokens, {name} {clock}", seconds)
            yield {column: cell for column, cell in row.items() if column != "llama.cpp"}


def bulk(setup: Setup) -> Iterator[Row]:
    """Every question retrieves four passages. There is KV memory for a quarter of those used."""
    folder = setup.data_path("nq_open")
    rows = read_rows(folder / "questions.jsonl")[: setup.scaled(1991)]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        found = plus(retrieve(corpus, param("question")))
        query = g(cross(INSTRUCTION, found, user(param("question"))), max_tokens=1, temperature=0)
        with _engine(setup, device="null") as engine:
            engine.index(folder / "passages.jsonl", corpus)
            warm = engine.prepare(monad(found), prefill=False, plus_attention="fast")
            tokens = int(warm.run_many(rows).stats["fresh_tokens"])
        memory = tokens // 4 * setup.engine(device="null").describe()[2]
        for mode in _MODES[1:]:
            fresh = []
            for off in ("order_rows", "none"):
                with _engine(setup, device="null", kv_memory=memory) as engine:
                    prepared = engine.prepare(query, plus_attention=mode, disabled_rewrites=off)
                    fresh.append(prepared.run_many(rows).stats["fresh_tokens"])
            yield {
                "Mode": f"`{mode}`",
                "Queries": f"{len(rows):,}",
                "Tokens in their passages": f"{tokens:,}",
                "Fresh, in arrival order": f"{fresh[0]:,}",
                "Fresh, reordered": f"{fresh[1]:,}",
                "Ratio": f"{fresh[0] / fresh[1]:.2f}",
            }
