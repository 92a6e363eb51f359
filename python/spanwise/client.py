"""Engine's methods, run by servers."""

import base64
import dataclasses
import operator
import os
import re
import ssl
import threading
import time
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from http.client import HTTPException
from typing import TYPE_CHECKING, NoReturn, Self, TypeVar

from spanwise import _core
from spanwise._core import Error
from spanwise._http import POLL_SECONDS, Json, Poll, Refused, Route, Servers
from spanwise._settings import check_text
from spanwise.prepared import Prepared, Progress, Result, Stream, Values, add_figures
from spanwise.query import Query, as_text

if TYPE_CHECKING:
    from spanwise._core import _Result

_Texts = Mapping[str, str]
_Stats = dict[str, float]
T = TypeVar("T")


class Client:
    """Safe to share between threads. It connects on each call, and not before.

    `urls` are servers of the same models. `wait_seconds` bounds the wait while all of them are
    busy. `settings` are those that need no loading, for every query.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        api_key: str | None = None,
        *,
        wait_seconds: float = 60,
        ssl_context: ssl.SSLContext | None = None,
        **settings: object,
    ) -> None:
        if isinstance(urls, str):
            urls = [url.strip() for url in urls.split(",")]
        if api_key is None:
            api_key = os.environ.get("SPANWISE_API_KEY", "").split(",")[0].strip()
        key = check_text(api_key, "The API key")
        self._servers: Servers | None = Servers(urls, key, wait_seconds, ssl_context)
        self._settings, self._keys = settings, _core.AffinityKeys()
        self._prepared: weakref.WeakSet[Prepared] = weakref.WeakSet()

    def run(
        self, query: Query, params: Values = None, *, progress: Progress = None, **settings: object
    ) -> Result:
        """`progress` is called often, with the seconds so far. The other figures come last."""
        return Prepared(self._query(query, settings)).run(params, progress=progress)

    def stream(self, query: Query, params: Values = None, **settings: object) -> Stream:
        return Prepared(self._query(query, settings)).stream(params)

    def explain(self, query: Query, params: Values = None, **settings: object) -> str:
        return Prepared(self._query(query, settings)).explain(params)

    def prepare(self, query: Query, *, prefill: bool = True, **settings: object) -> Prepared:
        """Has a server read the query, and compute the parts that no parameter changes."""
        remote = self._query(query, settings)
        remote.prepare(prefill)
        self._prepared.add(prepared := Prepared(remote, on_close=remote.forget))
        return prepared

    def index(self, *_: object, **__: object) -> NoReturn:
        raise Error(
            "A server's corpora are its operator's: make one with `spanwise index`, "
            "and list it with `spanwise serve --corpus NAME=FILE`."
        )

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """A vector of length 1 for each text. That of a long one is the mean of its passages."""
        if isinstance(texts, str):
            raise Error("embed takes a list of texts.")

        def send(part: Sequence[str]) -> Json:
            return self._post("embeddings", {"input": part, "encoding_format": "base64"})

        checked = [check_text(text, "A text") for text in texts]
        return [
            array("f", base64.b64decode(item["embedding"])).tolist()
            for start in range(0, len(checked), 2048)
            for _, answer in _in_parts(checked[start : start + 2048], send)
            for item in answer["data"]
        ]

    def tokenize(self, text: str) -> list[int]:
        """The tokens of a user's text, in which control tokens are ordinary text."""
        return list(self._post("tokenize", {"text": check_text(text, "The text")})["tokens"])

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of the tokens, without control tokens."""
        return str(self._post("detokenize", {"tokens": list(map(operator.index, ids))})["text"])

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> tuple[str, list[int]]:
        """The text and tokens of a chat, up to where the assistant's answer begins."""
        if any(set(message) != {"role", "content"} for message in messages):
            raise Error('A message must have the keys "role" and "content", and no others.')
        checked = [{k: check_text(v, f"A message's {k}") for k, v in m.items()} for m in messages]
        answer = self._post("tokenize", {"messages": checked})
        return answer["text"], answer["tokens"]

    def logits(self, ids: Sequence[int]) -> list[float]:
        """The logits of the token after `ids`, for the whole vocabulary."""
        answer = self._post("logits", {"tokens": list(map(operator.index, ids))})
        return array("f", answer["logits"]).tolist()

    def close(self) -> None:
        """Takes its prepared queries off the servers."""
        for prepared in list(self._prepared):
            prepared.close()
        self._servers = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Servers:
        servers = self._servers
        if servers is None:
            raise Error("The client is closed.")
        return servers

    def _post(self, path: str, body: Json) -> Json:
        return self._open().ask(lambda route: route.call(path, body))

    def _query(self, query: Query, settings: Mapping[str, object]) -> "_RemoteQuery":
        given = {
            name: check_text(str(value), f"The setting {name}")
            for name, value in {**self._settings, **settings}.items()
            if value is not None
        }
        return _RemoteQuery(self._open(), self._keys, as_text(query), given)


class _RemoteQuery:
    """Sent whole with each request, until it is prepared."""

    def __init__(
        self, servers: Servers, keys: _core.AffinityKeys, text: str, settings: _Texts
    ) -> None:
        self._servers, self._keys, self._text = servers, keys, text
        self._whole: Json = {"query": text, "settings": settings}
        self._parameters: list[str] = []
        self._lock = threading.Lock()
        # For each URL: the id, and the route that leads through a gateway to where it is kept.
        self._statements: dict[str, tuple[str, Route]] = {}
        self._is_prepared = False
        self._drop_all = weakref.finalize(self, _drop_all, self._statements)

    def parameters(self) -> list[str]:
        return self._parameters

    def prepare(self, prefill: bool) -> None:
        self._servers.ask(lambda route: self._prepare_on(route, prefill), self._affinity({}))
        self._is_prepared = True

    def forget(self) -> None:
        self._is_prepared = False
        self._drop_all()

    def run(
        self, values: _Texts, progress: Progress, on_text: Callable[[str], None] | None
    ) -> tuple["_Result", _Stats]:
        shown: list[str] = []

        def send(route: Route, query: Json) -> Json:
            body = query | {"params": values}
            if on_text is None:
                return route.call("query/execute", body)
            return _stream(route, body, shown, on_text)

        answer = self._execute(send, self._affinity(values), _poller(progress, {}))
        return _raw(answer), answer["stats"]

    def run_many(
        self, rows: Sequence[_Texts], progress: Progress
    ) -> tuple[list["_Result"], _Stats]:
        """Each server takes the rows that prefer it, side by side with the others."""
        is_alone = len(self._servers.urls) == 1
        keys = self._keys.next(self._text, (rows[:1] if is_alone else rows) or [{}])
        shares: dict[str, list[int]] = defaultdict(list)
        for number in range(len(rows)):
            shares["" if is_alone else self._servers.ranked(keys[number])[0]].append(number)
        results: dict[int, _Result] = {}
        stats: _Stats = {}
        lock, stopped, poll = threading.Lock(), threading.Event(), _poller(progress, stats)

        def check() -> None:
            if stopped.is_set():
                raise Error("The rows were given up.")

        def send(numbers: Sequence[int]) -> Json:
            part = {"rows": [dict.fromkeys(self._parameters) | dict(rows[n]) for n in numbers]}
            try:
                return self._execute(
                    lambda route, query: route.call("query/execute", query | part),
                    keys[numbers[0] if numbers and not is_alone else 0],
                    check,
                )
            except Refused as refusal:
                # The server counts within the part.
                if found := re.match(r"Row ([\d,]+)(.*)", str(refusal), re.DOTALL):
                    number = numbers[int(found[1].replace(",", "")) - 1]
                    raise Error(f"Row {number + 1:,}{found[2]}") from None
                raise

        def work(share: Sequence[int]) -> None:
            for numbers, answer in _in_parts(share, send):
                with lock:
                    results.update(zip(numbers, map(_raw, answer["results"]), strict=True))
                    add_figures(stats, answer["stats"])

        start = time.monotonic()
        with futures.ThreadPoolExecutor(len(self._servers.urls)) as pool:
            try:
                waiting = {pool.submit(work, share) for share in list(shares.values()) or [[]]}
                while waiting:
                    poll()
                    done, waiting = futures.wait(waiting, POLL_SECONDS)
                    for future in done:
                        future.result()
            finally:
                stopped.set()
        stats["seconds"] = time.monotonic() - start
        return [results[number] for number in range(len(rows))], stats

    def explain(self, values: _Texts) -> str:
        body = self._whole | {"params": values}
        affinity = self._affinity(values)
        return str(self._servers.ask(lambda to: to.call("query/explain", body), affinity)["plan"])

    def _affinity(self, values: _Texts) -> str:
        return self._keys.next(self._text, [values])[0]

    def _execute(self, send: Callable[[Route, Json], Json], affinity: str, poll: Poll) -> Json:
        def attempt(route: Route) -> Json:
            tried = None
            for _ in range(2 if self._is_prepared else 0):
                try:
                    with self._lock:
                        statement = self._statements.get(route.url)
                        if statement is None or statement is tried:
                            statement = self._prepare_on(route, prefill=False)
                    tried = statement
                    return send(route, {"prepared": statement[0]})
                except Refused as refusal:
                    if refusal.code not in ("prepared_not_found", "too_many_prepared"):
                        raise
            # Also where a server has no room, or a gateway sends each request to another one.
            return send(route, self._whole)

        return self._servers.ask(attempt, affinity, poll)

    def _prepare_on(self, route: Route, prefill: bool) -> tuple[str, Route]:
        if old := self._statements.pop(route.url, None):
            _drop(*old)
        answer = route.call("query/prepare", self._whole | {"prefill": prefill})
        self._parameters = answer["parameters"]
        statement = answer["id"], dataclasses.replace(route, poll=lambda: None)
        self._statements[route.url] = statement
        return statement


def _drop(statement: str, route: Route) -> None:
    """Not worth an error or a long wait: a server drops what goes unused."""
    deadline = time.monotonic() + 2

    def poll() -> None:
        if time.monotonic() > deadline:
            raise Error("The server is slow.")

    with suppress(Error, OSError, HTTPException):
        dataclasses.replace(route, poll=poll).call(f"query/prepare/{statement}", None, "DELETE")


def _drop_all(statements: dict[str, tuple[str, Route]]) -> None:
    for statement in list(statements.values()):
        _drop(*statement)


def _poller(progress: Progress, stats: _Stats) -> Poll:
    start = time.monotonic()

    def poll() -> None:
        if progress is not None:
            progress(defaultdict(int, stats, seconds=time.monotonic() - start))

    return poll


def _raw(answer: Json) -> "_Result":
    generations = [
        (g["text"], g["finish_reason"], g["seed"], g["depth"], list(g["probabilities"].items()))
        for g in answer["generations"]
    ]
    return answer["text"], generations, answer.get("error") or ""


def _in_parts(
    things: Sequence[T], send: Callable[[Sequence[T]], Json]
) -> Iterator[tuple[Sequence[T], Json]]:
    """Halves `things` until a server takes them. Yields each part, in order, with its answer."""
    try:
        yield things, send(things)
        return
    except Refused as refusal:
        if refusal.status != 413 or len(things) < 2:
            raise
    yield from _in_parts(things[: len(things) // 2], send)
    yield from _in_parts(things[len(things) // 2 :], send)


def _stream(route: Route, body: Json, shown: list[str], on_text: Callable[[str], None]) -> Json:
    """Gives `on_text` what goes beyond `shown`, the pieces from servers that broke off."""
    to_repeat, index = "".join(shown), 0
    last: Json = {}
    differs = "A server broke off, and the next one's text differs. A seed makes it the same."

    def take(event: Json) -> None:
        nonlocal to_repeat, index
        if "stats" in event:
            last.update(event)
            return
        for choice in event["choices"]:
            piece = "\n\n" * (choice["index"] - index) + choice["text"]
            index, both = choice["index"], min(len(piece), len(to_repeat))
            if piece[:both] != to_repeat[:both]:
                raise Error(differs)
            piece, to_repeat = piece[both:], to_repeat[both:]
            if piece:
                shown.append(piece)
                on_text(piece)

    route.events("query/execute?stream=true", body, take)
    if to_repeat:
        raise Error(differs)
    return last
