"""The command line. Results go to standard output, and all else to standard error."""

import argparse
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import duckdb

import spanwise
from spanwise import _core, _corpus, _files, _output, _script, _serve, _span_output, bench
from spanwise._core import Error, Settings, all_settings
from spanwise._settings import check_text, parse_settings
from spanwise.bench import peer
from spanwise.bench.setup import Setup


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _attempt(lambda: args.action(args))
    except BrokenPipeError:
        # Python would try the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _attempt(action: Callable[[], None]) -> int:
    """Reports a failure in one line. Returns the exit status."""
    try:
        action()
        return 0
    except BrokenPipeError:
        raise
    except (KeyboardInterrupt, Error, duckdb.Error, OSError, RuntimeError, MemoryError) as error:
        # DuckDB words a Ctrl-C that it sees itself as a RuntimeError.
        interrupts = KeyboardInterrupt | duckdb.InterruptException
        if isinstance(error, interrupts) or error.args == ("Query interrupted",):
            print("Interrupted.", file=sys.stderr)
            return 128 + signal.SIGINT
        print(f"Error: {_one_line(error)}", file=sys.stderr)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="spanwise", description=spanwise.__doc__)
    parser.add_argument("--version", action="version", version=f"spanwise {spanwise.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    settings = "".join(
        f"\n  {name}={Settings().get(name)}\n      {meaning}" for name, meaning in all_settings()
    )

    def add_command(
        name: str, action: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"settings, with their defaults:{settings}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(action=action)
        command.add_argument("--model", help="a Hugging Face name or a folder")
        command.add_argument(
            "--set", action="append", default=[], metavar="NAME=VALUE", help="change a setting"
        )
        return command

    sql = add_command("sql", _sql, "Run SQL statements and print the last result.")
    source = sql.add_mutually_exclusive_group()
    source.add_argument("query", nargs="?", metavar="QUERY", help="with none, a shell")
    source.add_argument("-f", "--file", help="read the statements from FILE; - is standard input")
    sql.add_argument("--db", default=":memory:", metavar="FILE", help="a DuckDB database")
    target = sql.add_mutually_exclusive_group()
    target.add_argument("--format", choices=_output.BY_FORMAT, help="table by default")
    target.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=", ".join(_output.BY_EXTENSION)
    )

    run = add_command("run", _run, "Run a span query and print its text.")
    run.add_argument("file", metavar="FILE", help="JSON or an s-expression; - is standard input")
    run.add_argument("--format", choices=["text", "json"], default="text")
    run.add_argument("--param", action="append", default=[], metavar="NAME=VALUE")
    run.add_argument("--rows", type=Path, metavar="FILE", help="run it for each row of a table")
    run.add_argument("--explain", action="store_true", help="draw the tree, and run nothing")
    for command in (sql, run):
        command.add_argument("--stats", type=Path, metavar="FILE", help="write the figures as JSON")

    _serve.add_options(
        add_command("serve", lambda args: _serve.run(args, _settings(args)), "Run the HTTP server.")
    )

    index = add_command("index", _index, "Make a corpus of texts, for retrieve.")
    index.add_argument("sources", nargs="+", type=Path, metavar="PATH", help="files and folders")
    index.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    index.add_argument("--column", action="append", default=[], help="a table's column to take")
    index.add_argument("--passage-tokens", type=int, default=_core.PASSAGE_TOKENS, metavar="N")
    index.add_argument("--prefill", action="store_true", help="also put its KV in kv_disk")

    measure = add_command(
        "bench", _bench, "Run the benchmarks, beside llama.cpp and the speed of light."
    )
    measure.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(bench.BENCHMARKS)}; all by default"
    )
    measure.add_argument("--data", type=Path, metavar="FOLDER", help="the public data sets")
    measure.add_argument("--scale", type=float, default=1, help="multiplies the rounds and rows")
    measure.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="for the tables and plots"
    )
    measure.add_argument("--peer", type=Path, metavar="FOLDER", help="where llama.cpp is kept")
    measure.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    measure.add_argument("--build-peer", action="store_true", help="download and build it first")

    cache = add_command("cache", _cache, "Show or drop the answers and KV that are kept on disk.")
    cache.add_argument("task", choices=["info", "clear"])
    cache.add_argument("--format", choices=["text", "json"], default="text")
    return parser


def _assignments(given: list[str], option: str) -> dict[str, str]:
    values = {}
    for assignment in given:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise Error(f"{option} takes NAME=VALUE, not {assignment!r}.")
        values[name] = value
    return values


def _settings(args: argparse.Namespace) -> dict[str, str]:
    settings = _assignments(args.set, "--set")
    if args.model is not None:
        settings["model"] = args.model
    parse_settings(settings)  # Or else a setting called "database" would pass as that argument.
    return settings


def _read(file: str) -> str:
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    return data.decode("utf-8-sig", "surrogateescape")


def _cache_folder(args: argparse.Namespace) -> Path:
    return parse_settings(_settings(args)).cache_folder()


def _check_writable(path: Path | None) -> None:
    """Spares a long query from failing at its very end."""
    if path is None:
        return
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise Error(f"Cannot write {path}: it must be a file in a folder that you can write to.")


def _finish(args: argparse.Namespace, summary: str, stats: dict[str, float]) -> None:
    sys.stdout.flush()
    if args.stats:
        with _files.naming(args.stats):
            args.stats.write_text(json.dumps(stats, indent=2) + "\n")
    print(_closing_line(summary, stats), file=sys.stderr)


def _sql(args: argparse.Namespace) -> None:
    if args.output and args.output.suffix.lower() not in _output.BY_EXTENSION:
        raise Error(f"-o takes a name that ends in {', '.join(_output.BY_EXTENSION)}.")
    if args.query and re.fullmatch(r"\S+\.sql", args.query):
        raise Error(f"To run the statements in a file, use spanwise sql -f {args.query}.")
    _check_writable(args.output)
    _check_writable(args.stats)
    with spanwise.connect(check_text(args.db, "The database's name"), **_settings(args)) as con:
        con.execute("SET python_enable_replacements = false")

        def execute(script: str) -> None:
            rows, stats = _script.run(con, check_text(script, "The SQL"), args.format, args.output)
            _finish(args, _count(rows, "row"), stats)

        if args.query is not None:
            execute(args.query)
        elif args.file or not sys.stdin.isatty():
            execute(_read(args.file or "-"))
        else:
            from spanwise import _shell

            _shell.run(
                lambda text: _attempt(lambda: execute(text)), _cache_folder(args) / "history"
            )


def _run(args: argparse.Namespace) -> None:
    _check_writable(args.stats)
    if args.explain and (args.stats or args.format != "text"):
        raise Error("--explain runs nothing, so it takes neither --stats nor --format.")
    query = check_text(_read(args.file), "The query")
    spanwise.Engine().prepare(query, prefill=False)  # A malformed query needs no model.
    params = _assignments(args.param, "--param")
    with spanwise.Engine(**_settings(args)) as engine:
        prepared = engine.prepare(query, prefill=False)
        rows = _span_output.bind_rows(prepared, args.rows, params) if args.rows else None
        if args.explain:
            _span_output.write(prepared.explain(rows[0] if rows else params))
        elif rows is None:
            result = _span_output.show_run(prepared, params, args.format)
            _finish(args, _count(len(result.generations), "generation"), result.stats)
        else:
            _finish(
                args, _count(len(rows), "row"), _span_output.show_rows(prepared, rows, args.format)
            )


def _index(args: argparse.Namespace) -> None:
    _check_writable(args.output)
    start = time.monotonic()
    files, skipped = _corpus.find(args.sources)
    with spanwise.Engine(**_settings(args)) as engine:
        passages = engine.index(
            files,
            args.output,
            columns=args.column,
            passage_tokens=args.passage_tokens,
            prefill=args.prefill,
        )
    parts = [_count(len(passages), "passage"), f"{time.monotonic() - start:.1f} s"]
    if skipped:
        kinds = ", ".join(sorted({file.suffix.lower() or "no ending" for file in skipped})[:10])
        parts.insert(1, f"{_count(len(skipped), 'file')} skipped ({kinds})")
    print(", ".join(parts), file=sys.stderr)


def _bench(args: argparse.Namespace) -> None:
    settings = {"store_answers": "none", "device": "cpu"} | _settings(args)
    args.peer = args.peer or _cache_folder(args) / "peer"
    if not 0 < args.scale <= 1000:
        raise Error("--scale must be above 0 and at most 1,000.")
    if args.build_peer and not peer.is_built(args.peer):
        print(f"Building llama.cpp in {args.peer}. It takes about ten minutes.", file=sys.stderr)
        peer.build(args.peer)
    built = not args.no_peer and peer.is_built(args.peer)
    if not built and not args.no_peer:
        print("llama.cpp is not there to compare with. --build-peer gets it.", file=sys.stderr)
    bench.run(
        args.names,
        Setup(settings, args.data, args.peer if built else None, args.scale, args.output),
    )


def _cache(args: argparse.Namespace) -> None:
    folder = _cache_folder(args)
    if args.task == "clear":
        _core.clear_store(folder)
    found = _core.summarize_store(folder)
    if args.format == "json":
        print(json.dumps({"folder": str(folder), **found}))
        return
    print(f"{folder}: {(found['bytes'] + found['span_bytes']) / 1e6:,.1f} MB")
    print(f"{_count(found['kept_answers'], 'answer')} kept for good")
    jobs = _count(found["unfinished_jobs"], "unfinished job")
    print(f"{_count(found['unfinished_answers'], 'answer')} of {jobs}")
    print(f"KV of {_count(found['spans'], 'span')}, {found['span_bytes'] / 1e6:,.1f} MB")


def _count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def _closing_line(summary: str, stats: dict[str, float]) -> str:
    parts = [summary, _count(stats["model_calls"], "model call")]
    fresh, requested = stats["fresh_tokens"], stats["requested_tokens"]
    # A span that is new is read once alone, and in part again in its place.
    parts.append(
        f"{fresh:,} of {requested:,} prompt tokens computed"
        if fresh <= requested
        else f"{fresh:,} tokens computed for {requested:,} prompt tokens"
    )
    for name, noun in (
        ("generated_tokens", "generated token"),
        ("stored_answers", "stored answer"),
        ("embedded_texts", "embedded text"),
        ("failed_rows", "failed row"),
        ("cut_answers", "cut answer"),
    ):
        if stats[name]:
            parts.append(_count(stats[name], noun))
    parts.append(f"{stats['seconds']:.1f} s")
    loading = f" (and {stats['load_seconds']:.1f} s to load)" if stats["load_seconds"] else ""
    return ", ".join(parts) + loading


def _one_line(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    # DuckDB opens with the kind of error, and ends with the statement and a pointer into it.
    text = re.sub(r"^(Invalid Input|Binder|Executor) Error: ", "", str(error) or repr(error))
    text = re.sub(r"(Original Line: .{200}).+", r"\1…", text)
    return " ".join(re.sub(r"\nLINE (\d+):.*", r" (line \1)", text, flags=re.DOTALL).split())
