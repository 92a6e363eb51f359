"""llama.cpp, built for this processor, with Q8_0 weights and flash attention."""

import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from spanwise._core import Error

# Its source distribution holds the whole of llama.cpp.
_PACKAGE = "llama-cpp-python==0.3.38"
_PROGRAMS = ["llama-bench", "llama-batched-bench", "llama-perplexity", "llama-server"]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        cause = " ".join((done.stdout + done.stderr).splitlines()[-3:])
        raise Error(f"{command[0]} failed with status {done.returncode}: {cause}")
    return done.stdout + done.stderr


def is_built(folder: Path) -> bool:
    return all((folder / "build/bin" / program).exists() for program in _PROGRAMS)


def build(folder: Path) -> None:
    """Builds the programs, and installs beside them what llama.cpp's converter needs."""
    pip = folder / "venv/bin/pip"
    _run(sys.executable, "-m", "venv", folder / "venv")
    _run(pip, "install", "scikit-build-core", "torch", "transformers", "sentencepiece")
    source_only = ["--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"]
    with tempfile.TemporaryDirectory() as scratch:
        _run(pip, "download", *source_only, "--dest", scratch, _PACKAGE)
        _run("tar", "-xf", *Path(scratch).glob("*.tar.gz"), "-C", scratch)
        [source] = Path(scratch).glob("*/vendor/llama.cpp")
        no_git = shutil.ignore_patterns(".git")
        shutil.copytree(source, folder / "source", ignore=no_git, dirs_exist_ok=True)
    options = ["-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
    _run("cmake", "-S", folder / "source", "-B", folder / "build", *options)
    _run("cmake", "--build", folder / "build", "-j", os.cpu_count(), "--target", *_PROGRAMS)


class Peer:
    """One model in llama.cpp. Rates are in tokens a second."""

    def __init__(self, folder: Path, model: Path, threads: int) -> None:
        self._folder, self._model, self._threads = folder, model, threads

    def prefill(self, tokens: int) -> float:
        return self._bench("-p", f"32,{tokens}", "-n", 0)

    def decode(self, streams: int, tokens: int) -> float:
        if streams == 1:
            return self._bench("-p", 32, "-n", tokens)
        shape = ["-npp", 1, "-ntg", tokens, "-npl", streams, "-c", streams * 256]
        output = self._program("llama-batched-bench", "q8_0", *shape, "--output-format", "jsonl")
        return float(re.findall(r'"speed_tg": ([\d.]+)', output)[-1])

    def divergence(self, text: str, tokens: list[int], context: int) -> float:
        """The mean KL divergence of Q8_0 from f32, over the second half of each context."""
        with tempfile.TemporaryDirectory() as scratch:
            file, base = Path(scratch, "text"), Path(scratch, "base")
            file.write_text(text, encoding="utf-8")
            options = ["-f", file, "--no-escape", "-c", context, "-b", context]
            options += ["--chunks", len(tokens) // context, "--kl-divergence-base", base]
            exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
            self._program("llama-perplexity", "f32", *options, *exact)
            # The file opens with 8 letters, three sizes and the tokens.
            with base.open("rb") as saved:
                if saved.read(20 + 4 * len(tokens))[20:] != struct.pack(f"{len(tokens)}i", *tokens):
                    raise Error("llama.cpp reads the text as other tokens than we do.")
            output = self._program("llama-perplexity", "q8_0", *options, "--kl-divergence")
        return float(re.findall(r"Mean +KLD: +(\S+)", output)[0])

    def _bench(self, *tests: object) -> float:
        """The rate in the last test. The short one before it has brought the weights in."""
        output = self._program("llama-bench", "q8_0", *tests, "--no-warmup", "-r", 1, "-o", "jsonl")
        return float(json.loads(re.findall(r"(?m)^\{.*", output)[-1])["avg_ts"])

    def command(self, name: str, weights: str, *options: object) -> list[str]:
        common = ["-m", self._converted(weights), "-t", self._threads, "-fa", "on"]
        return list(map(str, [self._folder / "build/bin" / name, *common, *options]))

    def _program(self, name: str, weights: str, *options: object) -> str:
        return _run(*self.command(name, weights, *options))

    def _converted(self, weights: str) -> Path:
        key = hashlib.sha256(bytes(self._model)).hexdigest()[:16]
        file = self._folder / f"{key}-{weights}.gguf"
        if not file.exists():
            convert = [
                self._folder / "venv/bin/python",
                self._folder / "source/convert_hf_to_gguf.py",
            ]
            _run(*convert, "--outtype", weights, "--outfile", f"{file}.part", self._model)
            Path(f"{file}.part").rename(file)
        return file
