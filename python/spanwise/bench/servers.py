"""Starts spanwise-server, and talks to it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from statistics import median
from typing import Any

import duckdb

import spanwise
from spanwise import _core, _hub
from spanwise._core import Error
from spanwise.bench.setup import Setup

Row = dict[str, str]


class Server:
    """On a free port of loopback. What it writes to standard error goes to ours."""

    def __init__(self, setup: Setup, changes: dict[str, object]) -> None:
        installed = Path(_core.__file__).with_name("spanwise-server")
        command = [os.environ.get("SPANWISE_SERVER") or str(installed), "--port", "0"]
        command += ["--model", f"{setup.label}={setup.model_folder()}"]
        for name, value in (changes | setup.settings).items():
            if name == "embedding_model":
                command += ["--embedding-model", str(_hub.find_embedder(str(value)))]
            elif name != "model":
                command += ["--set", f"{name}={value}"]
        keyless = {name: value for name, value in os.environ.items() if name != "SPANWISE_API_KEY"}
        self._process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, errors="replace", env=keyless
        )
        self._is_killed = False
        assert self._process.stderr
        for line in self._process.stderr:
            if line.startswith("Listening on "):
                break
            sys.stderr.write(line)
        else:
            raise Error(f"The server did not start, and ended with status {self._process.wait()}.")
        self.url = line.split()[2]
        self.port = int(self.url.rpartition(":")[2])
        self._echo = threading.Thread(target=sys.stderr.writelines, args=[self._process.stderr])
        self._echo.start()

    def metric(self, name: str, label: str = "") -> int:
        """The sum of the series that have this text among their labels."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        found = [line for line in lines if line.startswith((name + "{", name + " "))]
        return int(sum(float(line.split()[-1]) for line in found if label in line))

    def calls(self) -> int:
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def kill(self) -> None:
        self._is_killed = True
        self._process.kill()

    def close(self) -> None:
        """Fails unless the server ends well, or was killed on purpose."""
        self._process.terminate()
        try:
            self._process.wait(60)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._echo.join()
        if (status := self._process.wait()) != 0 and not self._is_killed:
            raise Error(f"The server ended with status {status}.")


@contextmanager
def started(setup: Setup, count: int, **changes: object) -> Iterator[list[Server]]:
    """The user's settings go before `changes`."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Server(setup, changes))) for _ in range(count)]


def kv_memory(setup: Setup, tokens: int) -> int:
    return tokens * setup.engine(device="null").describe()[2]


def through(*servers: Server) -> dict[str, str]:
    """The settings of a client."""
    return {"endpoint": ",".join(server.url for server in servers), "store_answers": "none"}


def connect(settings: dict[str, str]) -> duckdb.DuckDBPyConnection:
    con = spanwise.connect(**settings)
    con.execute("SELECT AI.IF('Ready?')").fetchall()
    return con


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def compared(measure: str, ours: list[float], baseline: list[float], notes: str) -> Row:
    """Medians, and the median and the range of the ratios within a round."""
    ratios = sorted(a / b for a, b in zip(ours, baseline, strict=True) if b)
    spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
    return {
        "Measure": measure,
        "Result": f"{median(ours):.4g}" if ours else "",
        "Baseline": f"{median(baseline):.4g}" if ratios else "",
        "Ratio": f"{median(ratios):.2f}{spread}" if ratios else "",
        "Notes": notes,
    }
