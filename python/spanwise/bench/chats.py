"""Chats over HTTP: many at once, and one at a time beside a bulk job or bulk embeddings."""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import cycle, islice
from statistics import median
from typing import Any

from spanwise._core import Error, Settings
from spanwise.bench import passages, peer_server, scale_out, servers
from spanwise.bench.servers import Row, compared
from spanwise.bench.setup import Setup
from spanwise.bench.tasks import read_rows
from spanwise.client import Client
from spanwise.sql import read_stats

_AT_ONCE = 16
_KINDS = ("a question", "a passage and a question")


@dataclass(frozen=True)
class _Reply:
    first_token_seconds: float
    prompt_tokens: int
    fresh_tokens: int


# For each kind of chat, its replies from a busy server and from an idle one.
_Pairs = dict[str, list[tuple[_Reply, _Reply]]]


def _prompts(setup: Setup) -> Iterator[tuple[str, str]]:
    """The two kinds in turn, each with its text."""
    texts = passages.read_passages(setup.data_path("nq_open"))
    for kind, row in zip(
        cycle(_KINDS), cycle(read_rows(setup.data_path("nq_open/questions.jsonl")))
    ):
        passage = f"{texts[row['gold_passage_ids'][0]]}\n\n" if kind == _KINDS[1] else ""
        yield kind, f"{passage}{row['question']}?"


def _chat(port: int, prompt: str, tokens: int) -> _Reply:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    usage: dict[str, Any] = {}
    began, times = time.perf_counter(), []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise Error(f"A chat was answered with {response.read()[:200]!r}")
        for event in servers.events(response):
            usage = event.get("usage") or usage
            # A server may announce the role before it has a token.
            if any(c["delta"].get("content") or c["finish_reason"] for c in event["choices"]):
                times.append(time.perf_counter() - began)
    if usage.get("completion_tokens") != tokens:
        raise Error(f"A chat of {tokens} tokens reported {usage}.")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return _Reply(times[0], usage["prompt_tokens"], usage["prompt_tokens"] - cached)


def _at_once(setup: Setup) -> Row:
    prompts, peer, tokens = _prompts(setup), setup.peer(), 64

    def race(ports: list[int], tokens: int) -> tuple[list[float], int]:
        """Each server's generated tokens a second, on new prompts, and a prompt's mean length."""
        texts, rates, lengths = [text for _, text in islice(prompts, _AT_ONCE)], [], set()
        for port in ports:
            began = time.perf_counter()
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                replies = [pool.submit(_chat, port, text, tokens) for text in texts]
            rates.append(_AT_ONCE * tokens / (time.perf_counter() - began))
            lengths.add(sum(reply.result().prompt_tokens for reply in replies))
        if len(lengths) > 1:
            raise Error("llama.cpp reads the chats as other tokens than we do.")
        return rates, lengths.pop() // _AT_ONCE

    with servers.started(setup, 1) as [server], ExitStack() as stack:
        slots = ["-np", _AT_ONCE, "-c", _AT_ONCE * 1024, "--cache-ram", 0]
        rivals = {
            stack.enter_context(peer_server.serving(peer, *slots, layout)): layout
            for layout in ("--kv-unified", "--no-kv-unified")
            if peer
        }
        # This round warms every server, and finds llama.cpp's faster layout.
        trial, _ = race([server.port, *rivals], tokens // 2)
        best = [port for _, port in sorted(zip(trial[1:], rivals, strict=True))[-1:]]
        rounds = [race([server.port, *best], tokens) for _ in range(setup.scaled(3))]
    return compared(
        f"Tokens/s of {_AT_ONCE} chats at once, against llama.cpp",
        [rates[0] for rates, _ in rounds],
        [rates[1] if peer else 0 for rates, _ in rounds],
        f"{median(length for _, length in rounds):.0f} tokens in and {tokens} out; llama.cpp "
        + (f"with {rivals[best[0]]}" if peer else "not run"),
    )


def _first_tokens(replies: _Pairs, where: str) -> Iterator[Row]:
    for kind, pairs in replies.items():
        during, idle = ([1000 * pair[i].first_token_seconds for pair in pairs] for i in (0, 1))
        notes = f"{len(pairs)} chats"
        if pairs:
            notes += f" of {median(reply.fresh_tokens for reply, _ in pairs):.0f} fresh tokens"
            notes += f"; at worst {max(during):.0f} ms, and {max(idle):.0f} when idle"
        yield compared(f"First token of {kind} {where}, ms, against idle", during, idle, notes)


def _beside_bulk(setup: Setup) -> Iterator[Row]:
    """Two servers take turns: one has the job and the chats at once, the other one by one."""
    prompts, chance, tokens = _prompts(setup), random.Random(1), 16
    replies: _Pairs = {kind: [] for kind in _KINDS}
    alone, disturbed, regret = [], [], [0.0, 0.0]
    with (
        servers.started(setup, 2, kv_memory=servers.kv_memory(setup, 4096)) as (calm, busy),
        servers.connect(servers.through(calm)) as calm_con,
        servers.connect(servers.through(busy)) as busy_con,
        ThreadPoolExecutor(1) as pool,
    ):
        for server in (calm, busy):
            _chat(server.port, "Ready?", 1)
        for round_ in range(setup.scaled(3)):
            sql = scale_out.filters(setup, 32, round_)
            alone.append(scale_out.timed(calm_con, sql)[0])
            job, asked = pool.submit(scale_out.timed, busy_con, sql), []
            while not job.done() and not busy.calls():
                time.sleep(0.001)
            while not job.done():
                # The pause lets a chat arrive at any point of a step.
                time.sleep(chance.uniform(0, alone[-1] / 5))
                if busy.calls():
                    kind, text = next(prompts)
                    asked.append((kind, text, _chat(busy.port, text, tokens)))
            disturbed.append(job.result()[0])
            for side, con in enumerate((busy_con, calm_con)):
                regret[side] += read_stats(con)["regret_tokens"]
            for kind, text, reply in asked:
                time.sleep(alone[-1] / 50)
                replies[kind].append((reply, _chat(calm.port, text, tokens)))
    yield from _first_tokens(replies, "in a bulk job")
    notes = f"regret {regret[0]:,.0f} tokens, and {regret[1]:,.0f} alone"
    yield compared("Seconds of that job, against alone", disturbed, alone, notes)


def _beside_embeddings(setup: Setup) -> Iterator[Row]:
    """Chats during one request for embeddings, and then the same on a server that is idle."""
    prompts, chance, tokens = _prompts(setup), random.Random(1), 16
    replies: _Pairs = {kind: [] for kind in _KINDS}
    texts = list(passages.read_passages(setup.data_path("nq_open")).values())
    model = Settings().get("embedding_model")
    with (
        servers.started(setup, 2, embedding_model=model) as (calm, busy),
        ThreadPoolExecutor(1) as pool,
    ):
        for server in (calm, busy):
            _chat(server.port, "Ready?", 1)
        job, asked = pool.submit(Client(busy.url, "").embed, texts[: setup.scaled(1024)]), []
        while not job.done():
            time.sleep(chance.uniform(0.1, 1))
            if busy.metric("spanwise_requests_in_progress"):
                kind, text = next(prompts)
                asked.append((kind, text, _chat(busy.port, text, tokens)))
        job.result()
        for kind, text, reply in asked:
            time.sleep(0.1)
            replies[kind].append((reply, _chat(calm.port, text, tokens)))
    yield from _first_tokens(replies, "beside embeddings")


def run(setup: Setup) -> Iterator[Row]:
    yield _at_once(setup)
    yield from _beside_bulk(setup)
    yield from _beside_embeddings(setup)
