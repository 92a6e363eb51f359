"""One model, for span queries."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from spanwise import _core, _hub
from spanwise._core import Error
from spanwise._settings import check_text, parse_settings


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # "stop", or "length" where max_tokens or the context ended it.
    seed: int
    depth: int  # How many g nodes stand around it.


@dataclass(frozen=True)
class Result:
    text: str
    stats: dict[str, float]
    generations: list[Generation]


class Engine:
    """Safe to share between threads. The weights are fetched and loaded on their first use."""

    def __init__(self, **settings: object) -> None:
        parsed = parse_settings(settings)
        self._model = parsed.get("model")
        self._folder = _hub.find_model(self._model)
        self._fetched = False
        self._engine: _core.Engine | None = _core.Engine(parsed, self._folder)

    def run(
        self,
        query: str | Mapping[str, object],
        *,
        progress: Callable[[dict[str, float]], None] | None = None,
    ) -> Result:
        """Runs JSON, an s-expression or a dict. `progress` gets the figures so far, often."""
        if not isinstance(query, str):
            try:
                query = json.dumps(query, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise Error(f"The query cannot be written as JSON: {error}.") from None
        parsed = _core.Query.parse(check_text(query, "The query"))
        text, stats, generations = self._with_weights().run(parsed, progress)
        return Result(text, stats, [Generation(*fields) for fields in generations])

    def tokenize(self, text: str) -> list[int]:
        """The tokens of a user's text, in which control tokens are ordinary text."""
        return self._open().tokenize(check_text(text, "The text"))

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of the tokens, without control tokens."""
        return self._open().detokenize(ids)

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> tuple[str, list[int]]:
        """The text and tokens of a chat, up to where the assistant's answer begins."""
        if any(set(message) != {"role", "content"} for message in messages):
            raise Error('A message must have the keys "role" and "content", and no others.')
        return self._open().chat_prompt(
            [
                (check_text(m["role"], "A role"), check_text(m["content"], "A message's content"))
                for m in messages
            ]
        )

    def logits(self, ids: Sequence[int]) -> list[float]:
        """The logits of the token after `ids`, for the whole vocabulary."""
        return self._with_weights().logits(ids)

    def close(self) -> None:
        """Returns the model's memory, once calls on other threads have ended."""
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> _core.Engine:
        engine = self._engine
        if engine is None:
            raise Error("The engine is closed.")
        return engine

    def _with_weights(self) -> _core.Engine:
        self._open()
        if not self._fetched:
            _hub.fetch_weights(self._model, self._folder)
            self._fetched = True
        return self._open()
