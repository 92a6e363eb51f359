"""How faithful int8 is, and how often AI.IF is right."""

from collections.abc import Iterator
from statistics import mean

import spanwise
from spanwise import _core
from spanwise._core import Error
from spanwise.bench import tasks
from spanwise.bench.setup import Setup

_CONTEXT = 512


def fidelity(setup: Setup) -> Iterator[dict[str, str]]:
    """The mean KL divergence from f32, over the second half of each 512 tokens of a text."""
    exact, engine, peer = setup.engine(precision="f32"), setup.engine(), setup.peer()
    size = _CONTEXT * setup.scaled(4)
    for name, file, column in (
        ("IMDB", "imdb/reviews.csv", "review"),
        ("Wikipedia", "nq_open/passages.jsonl", "text"),
    ):
        rows = tasks.read_rows(setup.data_path(file))[: size // 20]
        # Plain text, since both engines must read it as the same tokens.
        text = "\n".join(" ".join(row[column].split()) for row in rows if row[column].isascii())
        tokens = engine.tokenize(text)[:size]
        if len(tokens) < size:
            raise Error(f"{file} has too little text for this --scale.")
        contexts = (tokens[at : at + _CONTEXT] for at in range(0, size, _CONTEXT))
        ours = mean(_core.mean_divergence(exact, engine, context) for context in contexts)
        theirs = peer and peer.divergence(text, tokens, _CONTEXT)
        yield {
            "Model": setup.label,
            "Text": name,
            "Mean KL": f"{ours:.5f}",
            "llama.cpp": f"{theirs:.5f}" if theirs else "not run",
            "Ratio": f"{ours / theirs:.2f}" if theirs else "",
        }


def accuracy(setup: Setup) -> Iterator[dict[str, str]]:
    """On rows that played no part in choosing the wording."""
    with spanwise.connect(**setup.settings) as con:
        for task in tasks.TASKS:
            rows = task.rows(setup.data_path(), setup.scaled(100), held_out=True)
            columns = [list(column) for column in zip(*(values for values, _ in rows), strict=True)]
            values = ", ".join(f"unnest(${i + 2})" for i in range(len(columns)))
            query = f"SELECT AI.SCORE(PROMPT($1, {values}))"
            scores = [
                score for (score,) in con.execute(query, [task.template, *columns]).fetchall()
            ]
            answers = [answer for _, answer in rows]
            yield {
                "Model": setup.label,
                "Task": task.name,
                "Prompt": f"`{task.template}`",
                "Rows": str(len(rows)),
                "Accuracy": f"{tasks.accuracy(scores, answers, 0.5):.2f}",
                "AUC": f"{tasks.auc(scores, answers):.2f}",
            }


_PRODUCT_PAIRS = """
    WITH abt AS (FROM read_csv($1 || '/abt_buy/abt.csv')),
        buy AS (FROM read_csv($1 || '/abt_buy/buy.csv')),
        pairs AS (FROM read_csv($1 || '/abt_buy/pairs.csv'))
    SELECT a.id, a.name AS text, buy.name, abt_id IS NOT NULL AS truth
    FROM (FROM abt LIMIT $2) a CROSS JOIN buy LEFT JOIN pairs ON abt_id = a.id AND buy_id = buy.id
    QUALIFY row_number() OVER (PARTITION BY a.id, truth ORDER BY
        jaro_winkler_similarity(lower(a.name), lower(buy.name)) DESC, buy.id) <= if(truth, 1, 5)"""
_REACTION_PAIRS = """
    WITH documents AS (FROM read_csv($1 || '/bc5cdr/documents.csv') LIMIT $2),
        pairs AS (FROM read_csv($1 || '/bc5cdr/pairs.csv') SEMI JOIN documents ON id = document_id),
        terms AS (FROM read_csv($1 || '/bc5cdr/terms.csv')
            ORDER BY id NOT IN (SELECT term_id FROM pairs), md5(id) LIMIT 2 * $2)
    SELECT d.id, title || ' ' || abstract AS text, term AS name, term_id IS NOT NULL AS truth
    FROM documents d CROSS JOIN terms t LEFT JOIN pairs ON document_id = d.id AND term_id = t.id"""


def matching(setup: Setup) -> Iterator[dict[str, str]]:
    """Joins in which few pairs match. A product's non-matches are the five most alike in name."""
    with spanwise.connect(**setup.settings) as con:
        for name, pairs, count, template in (
            ("Abt-Buy", _PRODUCT_PAIRS, 30, "Is {0} the same product as {1}?"),
            ("BC5CDR", _REACTION_PAIRS, 20, "Does {0} report {1} as caused by a chemical?"),
        ):
            con.execute(
                f"CREATE OR REPLACE TABLE asked AS {pairs}",
                [str(setup.data_path()), setup.scaled(count)],
            )
            con.execute(
                "CREATE OR REPLACE TABLE asked AS"
                " SELECT *, AI.SCORE(PROMPT(?, text, name)) AS score FROM asked",
                [template],
            )
            [(rows, true, precision, recall, first)] = (
                con.execute("""SELECT count(*), sum(truth::INT),
                coalesce(avg(truth::INT) FILTER (score > 0.5), 0),
                avg((score > 0.5)::INT) FILTER (truth),
                (SELECT avg(best) FROM (SELECT arg_max(truth::INT, (score, NOT truth)) AS best
                    FROM asked GROUP BY id HAVING bool_or(truth))) FROM asked""").fetchall()
            )
            yield {
                "Model": setup.label,
                "Join": name,
                "Prompt": f"`{template}`",
                "Pairs": f"{rows:,}, {true:,} true",
                "A match ranks first": f"{first:.2f}",
                "Precision": f"{precision:.2f}",
                "Recall": f"{recall:.2f}",
            }
