"""Many connections for a long time, with mixed requests, some of which are abandoned."""

import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import duckdb

from spanwise.bench import servers
from spanwise.bench.servers import Row, Server
from spanwise.bench.setup import Setup
from spanwise.query import cross, g, param, plus, repeat, user

_CONNECTIONS = 200
_WORDS = "the a cat dog ship river sees takes leaves finds old red slow and under near".split()  # noqa: SIM905
_CHAT = "/v1/chat/completions"
_QUERY = "/v1/query/execute"
_LEFT = 'status="499"'
_OUTCOMES = ("Answered", "Dropped", "429", "5xx", "Other faults")


class _User:
    """One connection, which is kept between requests until it is dropped."""

    def __init__(self, server: Server, seed: int) -> None:
        self.counts = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._server, self._chance, self._last_seconds = server, random.Random(seed), 0.1
        self._connection = HTTPConnection("127.0.0.1", server.port, timeout=600)

    def run(self, stop: threading.Event) -> None:
        with closing(self._connection):
            while not stop.is_set():
                try:
                    self._act()
                except (OSError, HTTPException) as error:
                    self._fault("Other faults", repr(error))
                    self._connection.close()
                    stop.wait(1)

    def run_sql(self, stop: threading.Event) -> None:
        sql = """SELECT text FROM unnest(?) t(text)
            WHERE AI.IF(PROMPT('Is {0} true?', text)) AND AI.IF(PROMPT('Is {0} sad?', text))"""
        with servers.connect(servers.through(self._server)) as con:
            while not stop.is_set():
                try:
                    con.execute(sql, [[self._text() for _ in range(8)]]).fetchall()
                    self.counts["Answered"] += 1
                except duckdb.Error as error:
                    self._fault("Other faults", repr(error))
                    stop.wait(1)

    def _text(self) -> str:
        """Half of the texts come from a small pool, so that requests share KV."""
        chance = self._chance
        chance = chance if chance.random() < 0.5 else random.Random(chance.randrange(50))
        return " ".join(chance.choices(_WORDS, k=chance.randint(3, 60)))

    def _request(self) -> tuple[str, dict[str, object]]:
        chance, text = self._chance, self._text
        tokens, stream = chance.randint(1, 32), chance.random() < 0.5
        chat = {"messages": [{"role": "user", "content": text()}], "max_tokens": tokens}
        schema = {
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": {"type": "integer"}},
        }
        spans = plus(user(text()), user(text()), repeat(2, g(user(text()), max_tokens=4)))
        requests: list[tuple[str, dict[str, object]]] = [
            *[(_CHAT, chat | {"stream": stream})] * 3,
            (_CHAT, chat | {"stream": stream, "n": 2, "logprobs": True, "top_p": 0.9, "stop": "."}),
            (_CHAT, chat | {"stream": stream, "response_format": schema}),
            ("/v1/completions", {"prompt": [text(), text()], "max_tokens": 4, "stream": stream}),
            (
                f"{_QUERY}?stream={json.dumps(stream)}",
                g(cross(spans, user("Which is best?")), max_tokens=tokens),
            ),
        ]
        return chance.choice(requests)

    def _act(self) -> None:
        draw = self._chance.random()
        if draw < 0.2:
            self._drop(*self._request())
        elif draw < 0.25:
            self._ask("POST", _CHAT, {"messages": self._text()}, expected=400)
        elif draw < 0.3:
            query = g(cross(user(self._text()), user(param("text"))), max_tokens=4)
            if answer := self._ask("POST", "/v1/query/prepare", query):
                name, rows = json.loads(answer)["id"], [{"text": self._text()} for _ in range(4)]
                self._ask("POST", _QUERY, {"prepared": name, "rows": rows})
                self._ask("DELETE", f"/v1/query/prepare/{name}", None)
        else:
            began = time.perf_counter()
            self._ask("POST", *self._request())
            self._last_seconds = time.perf_counter() - began

    def _ask(self, method: str, path: str, body: object, expected: int = 200) -> bytes | None:
        self._connection.request(method, path, json.dumps(body).encode() if body else None)
        response = self._connection.getresponse()
        answer, status = response.read(), response.status
        if status == 429:
            self.counts["429"] += 1
            time.sleep(1)
        elif status >= 500 or b'data: {"error"' in answer:
            self._fault("5xx", f"{path}: {answer[-300:]!r}")
        elif status != expected:
            self._fault("Other faults", f"{path}: {status} {answer[-300:]!r}")
        else:
            self.counts["Answered"] += 1
            return answer
        return None

    def _drop(self, path: str, body: object) -> None:
        """Leaves within the body, while waiting, or after the answer's first line."""
        data, moment = json.dumps(body).encode(), self._chance.randrange(3)
        sent = data[: len(data) // 2] if moment == 0 else data
        self._connection.request("POST", path, sent, {"Content-Length": str(len(data))})
        if moment == 1:
            time.sleep(self._chance.uniform(0, self._last_seconds))
        elif moment == 2:
            with self._connection.getresponse() as response:
                if response.status >= 500:
                    self._fault("5xx", f"{path}: {response.read()[-300:]!r}")
                response.readline()
        self._connection.close()
        self.counts["Dropped"] += 1

    def _fault(self, outcome: str, detail: str) -> None:
        if not self.counts[outcome]:
            print(detail, file=sys.stderr)
        self.counts[outcome] += 1


def run(setup: Setup) -> Iterator[Row]:
    """The counts are running totals. KV memory is small, so that it soon fills and must evict."""
    with servers.started(setup, 1, kv_memory=servers.kv_memory(setup, 16_384)) as [server]:
        users, stop = [_User(server, seed) for seed in range(_CONNECTIONS + 1)], threading.Event()

        def row(moment: str) -> Row:
            return {
                "Seconds": moment,
                **{name: f"{sum(u.counts[name] for u in users):,}" for name in _OUTCOMES},
                "Seen to leave": f"{server.metric('spanwise_requests_total', _LEFT):,}",
                "Calls in hand": f"{server.calls():,}",
                "Held pages": f"{server.metric('spanwise_kv_pages', 'held'):,}",
                "Resident MB": f"{server.resident_bytes() / 1e6:,.1f}",
            }

        with ThreadPoolExecutor(len(users)) as pool:
            began = time.perf_counter()
            try:
                jobs = [pool.submit(users[0].run_sql, stop)]
                jobs += [pool.submit(other.run, stop) for other in users[1:]]
                for tenth in range(1, 11):
                    time.sleep(max(began + 60 * setup.scale * tenth - time.perf_counter(), 0))
                    yield row(f"{time.perf_counter() - began:.0f}")
            finally:
                stop.set()
        for job in jobs:
            job.result()
        # The server may not yet have seen the last clients leave.
        for _ in range(100):
            time.sleep(0.1 if server.metric("spanwise_kv_pages", "held") else 0)
        yield row("At rest")
