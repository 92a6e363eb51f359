"""The benchmarks. Each is a generator of the rows of one table."""

import platform
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from spanwise._core import Error, Settings, __version__, usable_cores
from spanwise.bench import (
    chats,
    cluster,
    commands,
    functions,
    quality,
    scale_out,
    soak,
    span_quality,
    span_speed,
    speed,
    suite,
)
from spanwise.bench.setup import Setup

_SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT = Settings().get("model")


@dataclass(frozen=True)
class Benchmark:
    rows: Callable[[Setup], Iterator[dict[str, str]]]
    models: tuple[str, ...]
    needs_data: bool = False
    needs_ray: bool = False


BENCHMARKS = {
    "prefill": Benchmark(speed.prefill, (_SMALL, _LARGE)),
    "decode": Benchmark(speed.decode, (_SMALL, _LARGE)),
    "start": Benchmark(commands.start, (_DEFAULT,)),
    "overhead": Benchmark(commands.overhead, (_SMALL,)),
    "filter": Benchmark(speed.sql_filter, (_SMALL, _LARGE), needs_data=True),
    "suite": Benchmark(suite.run, (_SMALL,), needs_data=True),
    "anchor": Benchmark(suite.long_anchor, (_SMALL,), needs_data=True),
    "limit": Benchmark(speed.limit, (_DEFAULT,), needs_data=True),
    "fidelity": Benchmark(quality.fidelity, (_SMALL,), needs_data=True),
    "accuracy": Benchmark(quality.accuracy, (_DEFAULT,), needs_data=True),
    "matching": Benchmark(quality.matching, (_DEFAULT,), needs_data=True),
    "classify": Benchmark(functions.classify, (_DEFAULT,), needs_data=True),
    "extract": Benchmark(functions.extract, (_DEFAULT,), needs_data=True),
    "typed": Benchmark(functions.typed, (_SMALL,)),
    "fused": Benchmark(functions.fused, (_SMALL,), needs_data=True),
    "cascade": Benchmark(functions.cascade, (_SMALL,), needs_data=True),
    "spans": Benchmark(span_speed.first_token, (_SMALL,), needs_data=True),
    "judge": Benchmark(span_speed.judge, (_SMALL,)),
    "bulk": Benchmark(span_speed.bulk, (_SMALL,), needs_data=True),
    "ray": Benchmark(cluster.workers, (_SMALL,), needs_ray=True),
    "plus": Benchmark(span_quality.short, (_DEFAULT,), needs_data=True),
    "plus-long": Benchmark(span_quality.long, (_SMALL,), needs_data=True),
    "needle": Benchmark(span_quality.needle, (_SMALL, _DEFAULT), needs_data=True),
    "chats": Benchmark(chats.run, (_SMALL,), needs_data=True),
    "soak": Benchmark(soak.run, (_SMALL,)),
    "scale_out": Benchmark(scale_out.run, (_SMALL,), needs_data=True),
}


def _machine() -> str:
    facts = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    named = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    parts = [facts.get("model name", platform.machine()), *named, f"{usable_cores()} cores"]
    return f"spanwise {__version__} on {', '.join(parts)}."


def _lines(benchmark: Benchmark, setup: Setup) -> Iterator[str]:
    models = [setup.settings["model"]] if "model" in setup.settings else benchmark.models
    rows = (row for model in models for row in benchmark.rows(setup.with_model(model)))
    for index, row in enumerate(rows):
        if index == 0:
            yield f"| {' | '.join(row)} |\n{'|---' * len(row)}|"
        yield f"| {' | '.join(row.values())} |"


def _lacks(benchmark: Benchmark, setup: Setup) -> str | None:
    if benchmark.needs_data and not setup.data:
        return "--data FOLDER; see docs/performance.md"
    if benchmark.needs_ray and not (find_spec("ray") and find_spec("pyarrow")):
        return "Ray: pip install 'spanwise[ray]'"
    return None


def run(names: list[str], setup: Setup) -> None:
    """Prints those benchmarks as Markdown tables, or with none all that can run."""
    for name in names:
        if name not in BENCHMARKS:
            raise Error(f"There is no benchmark {name!r}. They are {', '.join(BENCHMARKS)}.")
        if lack := _lacks(BENCHMARKS[name], setup):
            raise Error(f"The benchmark {name} needs {lack}.")
    if setup.output:
        if not find_spec("matplotlib"):
            raise Error("--output needs matplotlib for its plots: pip install matplotlib.")
        setup.output.mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        print(f"## {name}\n", flush=True)
        if lack := _lacks(BENCHMARKS[name], setup):
            print(f"Not run: it needs {lack}.\n")
            continue
        lines = [f"## {name}\n", f"{_machine()}\n"]
        for line in _lines(BENCHMARKS[name], setup):
            print(line, flush=True)
            lines.append(line)
        print()
        if setup.output:
            (setup.output / f"{name}.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
