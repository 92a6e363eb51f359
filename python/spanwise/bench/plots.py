"""The benchmarks' plots. Only these need matplotlib."""

from collections.abc import Mapping
from pathlib import Path

# By mode, or by the peer's name.
Seconds = Mapping[str, float]


def first_token(cold: Mapping[int, Seconds], cached: Mapping[int, Seconds], file: Path) -> None:
    """Both are by the number of documents."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for place, (title, times) in enumerate((("None cached", cold), ("All cached", cached)), 1):
        axes = figure.add_subplot(1, 2, place, title=title, xlabel="Documents", xticks=list(times))
        for name in next(iter(times.values())):
            axes.plot(list(times), [row[name] for row in times.values()], marker="o", label=name)
        axes.set(ylabel="Seconds to the first token", yscale="log" if place == 2 else "linear")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(file)


def queries(times: Mapping[str, Seconds], title: str, file: Path) -> None:
    """A group of bars for each query."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Seconds")
    names = list(next(iter(times.values())))
    height = 0.8 / len(names)
    for index, name in enumerate(names):
        places = [row + (index + 0.5) * height - 0.4 for row in range(len(times))]
        axes.barh(places, [row[name] for row in times.values()], height, label=name)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(file)
