"""`spanwise serve`: turns the models' names into folders, and becomes spanwise-server."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from spanwise import _core, _hub
from spanwise._core import Error, Settings

# The program has the defaults and checks the values.
_PASSED_ON = (
    ("--host", "ADDRESS", "127.0.0.1 by default; beyond loopback it needs a key or --no-auth"),
    ("--port", "N", "8000 by default; 0 takes a free one"),
    ("--max-body", "BYTES", "of a request; 32000000 by default"),
    ("--max-requests", "N", "in progress at once; 256 by default"),
    ("--max-prepared", "N", "statements for each key; 256 by default"),
    ("--idle-seconds", "N", "that a connection may wait between requests; 75 by default"),
    ("--patience-seconds", "N", "for a client to send a request, or to read on; 30 by default"),
    ("--prepared-seconds", "N", "that an unused prepared statement is kept; 3600 by default"),
    ("--drain-seconds", "N", "that requests get to finish after SIGTERM; 30 by default"),
)


def add_options(command: argparse.ArgumentParser) -> None:
    for flag, metavar, summary in (
        ("--extra-model", "[NAME=]MODEL", "serve this one too"),
        ("--corpus", "NAME=FILE", "let retrieve use it by that name"),
        ("--api-key", "KEY", "accept this key; or set SPANWISE_API_KEY, with commas between keys"),
    ):
        command.add_argument(flag, action="append", default=[], metavar=metavar, help=summary)
    command.add_argument("--embedding-model", metavar="[NAME=]MODEL")
    command.add_argument("--no-auth", action="store_true", help="serve a network without a key")
    for flag, metavar, summary in _PASSED_ON:
        command.add_argument(flag, metavar=metavar, help=summary)


def run(args: argparse.Namespace, settings: dict[str, str]) -> None:
    environment = dict(os.environ)
    if any(not key.strip() or "," in key for key in args.api_key):
        raise Error("--api-key takes one key, which is not empty and has no comma.")
    if args.api_key:
        # Other users of the machine can read a command line.
        environment["SPANWISE_API_KEY"] = ",".join(args.api_key)

    program = Path(_core.__file__).with_name("spanwise-server")
    command = [str(program), *(["--no-auth"] if args.no_auth else [])]
    for model in (settings.pop("model", Settings().get("model")), *args.extra_model):
        command += ["--model", _named_folder(model, _find_with_weights)]
    default = Settings().get("embedding_model")
    embedder = settings.pop("embedding_model", default)
    try:
        found = _named_folder(args.embedding_model or embedder, _hub.find_embedder)
        command += ["--embedding-model", found]
    except Error as error:
        if (args.embedding_model or embedder) != default:
            raise
        print(f"Serving without embeddings and retrieval. {error}", file=sys.stderr, flush=True)
    for flag, _, _ in _PASSED_ON:
        if (value := getattr(args, flag[2:].replace("-", "_"))) is not None:
            command += [flag, value]
    for corpus in args.corpus:
        command += ["--corpus", corpus]
    for name, value in settings.items():
        command += ["--set", f"{name}={value}"]
    os.execve(program, command, environment)


def _find_with_weights(name: str) -> Path:
    folder = _hub.find_model(name)
    _hub.fetch_weights(name, folder)
    return folder


def _named_folder(given: str, find: Callable[[str], Path]) -> str:
    """NAME=FOLDER, from [NAME=]MODEL. With no NAME, requests call the model as it was given."""
    name, equals, model = given.partition("=")
    if not equals or os.path.isdir(given):
        name, model = given.replace("=", "_"), given
    return f"{name}={find(model)}"
