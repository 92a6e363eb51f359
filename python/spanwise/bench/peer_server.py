"""Drives llama.cpp's server, with prompt caching."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

from spanwise._core import Error
from spanwise.bench.peer import Peer

_SLOT_TOKENS = 6144


def _request(port: int, body: dict[str, object]) -> str:
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("POST", "/completion", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"llama.cpp's server answered {response.read()[:200]!r}")
        return str(json.load(response)["content"])
    finally:
        connection.close()


def _ask(port: int, prompts: list[str], slot: int = -1) -> None:
    for prompt in prompts:
        options = {"n_predict": 1, "temperature": 0, "cache_prompt": True, "id_slot": slot}
        _request(port, {"prompt": prompt, **options})


@contextmanager
def serving(peer: Peer, *options: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = peer.command("llama-server", "q8_0", "--host", "127.0.0.1", "--port", port, *options)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise Error(f"llama.cpp's server ended with status {server.returncode}.")
                try:
                    _ask(port, ["Ready?"])
                    break
                except ConnectionError:
                    time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _in_slots(peer: Peer, documents: list[list[str]], slots: int) -> float:
    options = ["-np", slots, "-c", slots * _SLOT_TOKENS, "--cache-ram", 0]
    with serving(peer, *options) as port, ThreadPoolExecutor(slots) as pool:

        def run_slot(slot: int) -> None:
            for prompts in documents[
                slot * len(documents) // slots : (slot + 1) * len(documents) // slots
            ]:
                _ask(port, prompts, slot)

        began = time.perf_counter()
        list(pool.map(run_slot, range(slots)))
        return time.perf_counter() - began


def by_document(peer: Peer, documents: list[list[str]]) -> tuple[float, int]:
    """All of a document's prompts in one slot, and documents that begin alike in turn.

    Returns the seconds, and the number of slots that did best in a trial.
    """
    documents = sorted(documents)
    trial = [prompts[:12] for prompts in documents[:8]]
    counts = [count for count in (1, 4, 8) if count <= len(documents)]
    slots = min(counts, key=lambda count: _in_slots(peer, trial, count)) if counts[1:] else 1
    return _in_slots(peer, documents, slots), slots


def by_predicate(peer: Peer, predicates: list[list[str]]) -> float:
    """Each predicate over all its rows before the next, four requests at a time."""
    with serving(peer, "-c", 4 * _SLOT_TOKENS) as port, ThreadPoolExecutor(4) as pool:
        began = time.perf_counter()
        for prompts in predicates:
            list(pool.map(lambda prompt: _ask(port, [prompt]), prompts))
        return time.perf_counter() - began


def first_tokens(peer: Peer, prompts: list[str]) -> list[float]:
    """The seconds that each takes, one after another."""
    seconds = []
    with serving(peer, "-np", 1, "-c", 8192) as port:
        for prompt in prompts:
            began = time.perf_counter()
            _ask(port, [prompt])
            seconds.append(time.perf_counter() - began)
    return seconds


def generate(peer: Peer, prompts: list[str], options: dict[str, object]) -> tuple[list[str], float]:
    """The greedy answers and the seconds, with one slot or with four, whichever is faster."""

    def run(slots: int) -> tuple[list[str], float]:
        body = {"n_predict": 512, "temperature": 0, "cache_prompt": True, **options}
        started = serving(peer, "-np", slots, "-c", slots * 2048, "--cache-ram", 0)
        with started as port, ThreadPoolExecutor(slots) as pool:
            began = time.perf_counter()
            answers = list(pool.map(lambda p: _request(port, {"prompt": p, **body}), prompts))
            return answers, time.perf_counter() - began

    return min(map(run, (1, 4)), key=lambda found: found[1])
