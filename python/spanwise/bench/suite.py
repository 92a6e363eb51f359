"""Seven AI-SQL queries, each with KV memory for eight of its documents."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

import duckdb

import spanwise
from spanwise.bench import peer_server, plots
from spanwise.bench.setup import Setup
from spanwise.sql import read_stats


@dataclass(frozen=True)
class Step:
    """An AI.IF on the document, and perhaps on each `name` of a table."""

    template: str
    partners: str | None = None

    @property
    def prompt(self) -> str:
        partner = f", {self.partners}.name" if self.partners else ""
        return f"PROMPT('{self.template}', text{partner})"


@dataclass(frozen=True)
class Query:
    name: str
    documents: str
    rows: int
    steps: tuple[Step, ...]

    @property
    def tables(self) -> list[str]:
        return [step.partners for step in self.steps if step.partners]

    @property
    def sql(self) -> str:
        where = " AND ".join(f"AI.IF({step.prompt})" for step in self.steps)
        return f"SELECT count(*) FROM {', '.join(['documents', *self.tables])} WHERE {where}"


_REVIEWS = "SELECT review FROM read_csv($data || '/imdb/reviews.csv')"
_ABSTRACTS = "SELECT title || ' ' || abstract FROM read_csv($data || '/bc5cdr/documents.csv')"
# About 4,000 tokens each.
_BOOKS = """SELECT left(string_agg(abstract, ' ' ORDER BY id), 17500)
    FROM read_csv($data || '/bc5cdr/documents.csv') GROUP BY id % 8 ORDER BY id % 8"""
_PRODUCTS = "SELECT name || ': ' || description FROM read_csv($data || '/abt_buy/abt.csv')"
# Each chat after its 4th, 8th and 12th message.
_TRANSCRIPTS = """
    SELECT array_to_string(
        [m.role || ': ' || coalesce(m.content, '') FOR m IN messages[:turns]], chr(10))
    FROM read_json($data || '/tau_airline/transcripts.jsonl'), unnest([4, 8, 12]) u(turns)
    ORDER BY md5(id::VARCHAR), turns"""
_PARTNERS = {
    "terms": "SELECT term FROM read_csv($data || '/bc5cdr/terms.csv') LIMIT 40",
    "drugs": """SELECT DISTINCT split_part(chemicals, '|', 1)
        FROM (FROM read_csv($data || '/bc5cdr/pairs.csv') LIMIT 30) ORDER BY 1 LIMIT 20""",
    "offers": "SELECT name FROM read_csv($data || '/abt_buy/buy.csv') LIMIT 30",
}

_LIKED = Step("Did the reviewer like the movie? {0}")
_REPORTS = Step("Does {0} report {1}?", "terms")
QUERIES = [
    Query("One filter", _REVIEWS, 50, (_LIKED,)),
    Query("Two filters", _REVIEWS, 50, (_LIKED, Step("Does {0} discuss the ending?"))),
    Query("Abstracts and terms", _ABSTRACTS, 22, (_REPORTS,)),
    Query(
        "Two filters, then the join",
        _ABSTRACTS,
        22,
        (Step("Is {0} about human patients?"), Step("Does {0} describe a side effect?"), _REPORTS),
    ),
    Query("Three tables", _ABSTRACTS, 16, (Step("Does {0} study {1}?", "drugs"), _REPORTS)),
    Query("Product match", _PRODUCTS, 20, (Step("Is {0} the same product as {1}?", "offers"),)),
    Query(
        "Transcripts",
        _TRANSCRIPTS,
        27,
        (Step("Is the customer in {0} changing a flight?"), Step("Is the agent in {0} polite?")),
    ),
]


def _set_up(con: duckdb.DuckDBPyConnection, setup: Setup, query: Query) -> None:
    sources = {table: (_PARTNERS[table], "name") for table in query.tables}
    sources["documents"] = (f"{query.documents} LIMIT {setup.scaled(query.rows)}", "text")
    for table, (source, column) in sources.items():
        con.execute(f"CREATE TABLE {table}({column}) AS {source}", {"data": str(setup.data_path())})
    if "kv_memory" not in setup.settings:
        page_bytes = setup.engine(device="null").describe()[2]
        # The mean document, but at least the longest prompt.
        [(tokens,)] = con.execute("""SELECT greatest(8 * avg(n), max(n) + 100)
            FROM (SELECT AI.COUNT_TOKENS(text) AS n FROM documents)""").fetchall()
        con.execute(f"SET spanwise_kv_memory = {int(tokens) * page_bytes}")
    con.execute("SELECT AI.IF('Ready?')").fetchall()


def _prompts(con: duckdb.DuckDBPyConnection, query: Query) -> list[list[list[str]]]:
    """For each document and step, the prompts that its row gets to, given our verdicts."""
    documents = []
    for (row,) in con.execute("SELECT rowid FROM documents ORDER BY 1").fetchall():
        steps: list[list[str]] = []
        for step in query.steps:
            asked = con.execute(f"""SELECT AI.PROMPT_TEXT({step.prompt}), AI.IF({step.prompt})
                FROM documents {f", {step.partners}" if step.partners else ""}
                WHERE documents.rowid = {row} ORDER BY 1""").fetchall()
            steps.append([text for text, _ in asked])
            if not any(verdict for _, verdict in asked):
                break
        documents.append(steps)
    return documents


def _measure(setup: Setup, query: Query, as_tools: bool) -> tuple[dict[str, str], dict[str, float]]:
    """Its row, and the seconds of each way."""
    with spanwise.connect(**setup.settings) as con:
        _set_up(con, setup, query)
        began = time.perf_counter()
        con.execute(query.sql).fetchall()
        ours = time.perf_counter() - began
        stats, peer = read_stats(con), setup.peer()
        documents = _prompts(con, query) if peer else []
    seconds = {"spanwise": ours}
    row = {
        "Model": setup.label,
        "Query": query.name,
        "Calls": f"{stats['model_calls']:,}",
        "Fresh tokens": f"{stats['fresh_tokens']:,}",
        "Regret": f"{stats['regret_tokens']:,}",
        "Seconds": f"{ours:.1f}",
        "Times the speed of light": f"{ours / stats['speed_of_light_seconds']:.2f}",
        "Outside the model": f"{1 - stats['model_seconds'] / ours:.1%}",
    }
    if not peer:
        return row | {"llama.cpp": "not run"}, seconds
    best, slots = peer_server.by_document(peer, [list(chain(*steps)) for steps in documents])
    seconds["llama.cpp at its best"] = best
    if as_tools:
        predicates = [list(chain(*rows)) for rows in zip_longest(*documents, fillvalue=[])]
        seconds["llama.cpp as SQL tools drive it"] = peer_server.by_predicate(peer, predicates)
    for name, theirs in list(seconds.items())[1:]:
        row[name] = f"{theirs:.1f} ({theirs / ours:.1f}×)"  # noqa: RUF001
    return row | {"Its best slots": str(slots)}, seconds


def run(setup: Setup) -> Iterator[dict[str, str]]:
    times = {}
    for query in QUERIES:
        row, times[query.name] = _measure(setup, query, as_tools=True)
        yield row
    if setup.output:
        plots.queries(times, setup.label, setup.output / "suite.svg")


def long_anchor(setup: Setup) -> Iterator[dict[str, str]]:
    yield _measure(setup, Query("Long anchors", _BOOKS, 2, (_REPORTS,)), as_tools=False)[0]
