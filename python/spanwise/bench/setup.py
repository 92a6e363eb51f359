"""What a benchmark runs on."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from spanwise import _core, _hub
from spanwise._settings import parse_settings
from spanwise.bench.peer import Peer


@dataclass(frozen=True)
class Setup:
    settings: dict[str, str]
    data: Path | None
    peer_folder: Path | None
    scale: float
    output: Path | None = None  # The folder for tables and plots.

    def with_model(self, model: str) -> Self:
        return replace(self, settings=self.settings | {"model": model})

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)

    @property
    def label(self) -> str:
        return os.path.basename(self.settings["model"].rstrip("/")).removesuffix("-Instruct")

    def data_path(self, name: str = "") -> Path:
        assert self.data
        return self.data / name

    def model_folder(self) -> Path:
        folder = _hub.find_model(self.settings["model"])
        _hub.fetch_weights(self.settings["model"], folder)
        return folder

    def engine(self, **changes: str) -> _core.Engine:
        return _core.Engine(parse_settings(self.settings | changes))

    def peer(self) -> Peer | None:
        threads = parse_settings(self.settings).get("threads")
        count = _core.usable_cores() if threads == "auto" else int(threads)
        return Peer(self.peer_folder, self.model_folder(), count) if self.peer_folder else None
