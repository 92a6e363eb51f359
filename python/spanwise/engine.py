"""The models of span queries."""

from collections.abc import Mapping, Sequence
from typing import Self
from weakref import WeakSet

from spanwise import _core, _corpus
from spanwise._core import Error
from spanwise._settings import check_text, parse_settings
from spanwise.prepared import Prepared, Progress, Result, Stream, Values
from spanwise.query import Query, as_text


class Engine:
    """Safe to share between threads. A model's weights are fetched and loaded on their first use.

    The methods that take a query also take settings that need no loading, such as plus_attention.
    """

    def __init__(self, **settings: object) -> None:
        self._settings = settings
        self._parsed = parse_settings(settings)
        self._engine: _core.Engine | None = _core.Engine(self._parsed)
        self._prepared: WeakSet[Prepared] = WeakSet()
        if settings.get("model") is not None:
            self._engine.open()

    def run(
        self, query: Query, params: Values = None, *, progress: Progress = None, **settings: object
    ) -> Result:
        """`progress` gets the figures so far, often."""
        return self.prepare(query, prefill=False, **settings).run(params, progress=progress)

    def stream(self, query: Query, params: Values = None, **settings: object) -> Stream:
        return self.prepare(query, prefill=False, **settings).stream(params)

    def explain(self, query: Query, params: Values = None, **settings: object) -> str:
        return self.prepare(query, prefill=False, **settings).explain(params)

    def prepare(self, query: Query, *, prefill: bool = True, **settings: object) -> Prepared:
        """Reads the query, and computes the parts that no parameter changes."""
        changed = parse_settings(self._settings | settings)
        for name, value in settings.items():
            if not parse_settings(self._settings | {name: value}).loads_like(self._parsed):
                raise Error(f"The setting {name} must be given to Engine, not to a query.")
        parsed = _core.Query(self._open(), as_text(query), changed)
        if prefill:
            parsed.prefill()
        self._prepared.add(prepared := Prepared(parsed))
        return prepared

    def index(
        self,
        sources: _corpus.Sources,
        file: _corpus.PathLike,
        *,
        columns: Sequence[str] = (),
        passage_tokens: int = _core.PASSAGE_TOKENS,
        prefill: bool = False,
    ) -> list[str]:
        """Cuts files and folders into passages, writes their corpus, and returns them."""
        room = int(self._parsed.get("kv_disk"))
        if prefill and room == 0:
            raise Error("Prefilling a corpus needs room on disk: set kv_disk, such as to 10GB.")
        passages = _corpus.write(self._open(), sources, file, columns, passage_tokens)
        if prefill:
            opening = self.chat_prompt(
                [{"role": role, "content": ""} for role in ("system", "user")]
            )
            tokens = sum(len(opening[1]) + len(self.tokenize(passage)) for passage in passages)
            if (size := tokens * self._open().describe()[2] * 1.05) > room:
                needed = f"{size / 1e6 + 1:.0f}MB"
                raise Error(f"The corpus is written, but to prefill it kv_disk must be {needed}.")
            warm = '(monad (+ (user (param "passage"))))'
            self.prepare(warm, prefill=False, plus_attention="fast").run_many(
                {"passage": passage} for passage in passages
            )
        return passages

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """A vector of length 1 for each text. That of a long one is the mean of its passages."""
        if isinstance(texts, str):
            raise Error("embed takes a list of texts.")
        flat = _core.embed(self._open(), [check_text(text, "A text") for text in texts])
        width = len(flat) // max(len(texts), 1)
        return [flat[i * width : (i + 1) * width] for i in range(len(texts))]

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
        return self._open().logits(ids)

    def close(self) -> None:
        """Returns the models' memory, once calls on other threads have ended."""
        for prepared in list(self._prepared):
            prepared.close()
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
