"""A span query that has been read, and what running it gives."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Protocol, Self

from spanwise._core import Error
from spanwise._settings import check_text

if TYPE_CHECKING:
    from spanwise._core import _Result

Values = Mapping[str, object] | None
Progress = Callable[[dict[str, float]], None] | None

# Figures that say when something first happened, or are 0 if it never did.
_MOMENTS = ("first_token_seconds", "inputs_ready_seconds")


def add_figures(total: dict[str, float], more: Mapping[str, float]) -> None:
    """Of work that ran side by side."""
    for name, value in more.items():
        old = total.get(name, 0)
        total[name] = min(old, value) if name in _MOMENTS and old and value else old + value


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # "stop", or "length" where max_tokens or the context ended it.
    seed: int
    depth: int  # How many calls stand around it.
    probabilities: dict[str, float] = field(default_factory=dict)  # Of a choose or a vote.


@dataclass(frozen=True)
class Result:
    text: str
    stats: dict[str, float]
    generations: list[Generation]
    error: str | None = None  # Why a row of a bulk has no answer.


class Results(list[Result]):
    """Those of a bulk, in the order of its rows. It and each have the whole bulk's figures."""

    stats: dict[str, float]


def _result(raw: "_Result", stats: dict[str, float]) -> Result:
    text, generations, error = raw
    made = [Generation(t, why, seed, depth, dict(p)) for t, why, seed, depth, p in generations]
    return Result(text, stats, made, error or None)


def _is_missing(value: object) -> bool:
    """None, or what pandas has in its place."""
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def _texts(values: Values) -> dict[str, str]:
    if not isinstance(values, Mapping | None):
        raise Error(f"The values of parameters must be a dict, not {type(values).__name__}.")
    texts = {}
    for name, value in (values or {}).items():
        if not isinstance(value, str) and hasattr(value, "__len__"):
            raise Error(f"The parameter {name} must be a text or a number.")
        if not _is_missing(value):
            texts[check_text(name, "A name")] = check_text(str(value), f"The parameter {name}")
    return texts


class Stream(Iterator[str]):
    """The pieces of a result's text. Closing or dropping it stops the work."""

    def __init__(self, run: Callable[[Progress, Callable[[str], None]], Result]) -> None:
        self.result: Result | None = None  # Once the last piece has been taken.
        self._is_over = False
        self._queue: SimpleQueue[str | Result | Exception] = SimpleQueue()
        put, cancelled, owner = self._queue.put, threading.Event(), threading.current_thread()

        def check(_: dict[str, float]) -> None:
            # A stream that was left unread must not keep the process alive.
            if cancelled.is_set() or not (owner.is_alive() or threading.main_thread().is_alive()):
                raise Error("The stream is closed.")

        def work() -> None:
            try:
                put(run(check, put))
            except Exception as error:
                put(error)

        self._cancel = weakref.finalize(self, cancelled.set)
        self._worker = threading.Thread(target=work)
        self._worker.start()

    def __next__(self) -> str:
        if self._is_over:
            raise StopIteration
        try:
            piece = self._queue.get()
        except BaseException:
            self.close()
            raise
        if isinstance(piece, str):
            return piece
        self.close()
        if isinstance(piece, Exception):
            raise piece
        self.result = piece
        raise StopIteration

    def close(self) -> None:
        self._is_over = True
        self._cancel()
        self._worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Query(Protocol):
    """In this process, or on servers."""

    def parameters(self) -> list[str]: ...
    def run(
        self, values: Mapping[str, str], progress: Progress, on_text: Callable[[str], None] | None
    ) -> tuple["_Result", dict[str, float]]: ...
    def run_many(
        self, rows: Sequence[Mapping[str, str]], progress: Progress
    ) -> tuple[list["_Result"], dict[str, float]]: ...
    def explain(self, values: Mapping[str, str], /) -> str: ...


class Prepared:
    """Made by Engine.prepare or Client.prepare. Safe to share between threads."""

    def __init__(self, query: _Query, on_close: Callable[[], None] | None = None) -> None:
        self._query: _Query | None = query
        self._on_close = on_close
        self.parameters = query.parameters()

    def run(self, params: Values = None, *, progress: Progress = None) -> Result:
        return _result(*self._open().run(_texts(params), progress, None))

    def stream(self, params: Values = None) -> Stream:
        query, values = self._open(), _texts(params)
        return Stream(lambda progress, on_text: _result(*query.run(values, progress, on_text)))

    def explain(self, params: Values = None) -> str:
        """The tree before and after it is optimized. Parameters may be left out."""
        return self._open().explain(_texts(params))

    def run_many(
        self, rows: Iterable[Mapping[str, object]], *, progress: Progress = None
    ) -> Results:
        """Other keys than the parameters are ignored. A row with a None costs no call."""
        bound = []
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Error(f"A row must be a dict, not {type(row).__name__}.")
            if missing := [name for name in self.parameters if name not in row]:
                raise Error(f"Row {number:,} has no value for the parameter {missing[0]}.")
            bound.append(_texts({name: row[name] for name in self.parameters}))
        results = Results()
        raws, results.stats = self._open().run_many(bound, progress)
        results.extend(_result(raw, results.stats) for raw in raws)
        return results

    def close(self) -> None:
        """Lets go of the KV of its fixed parts."""
        self._query = None
        if self._on_close:
            self._on_close()

    def _open(self) -> _Query:
        query = self._query
        if query is None:
            raise Error("The query or its engine is closed.")
        return query
