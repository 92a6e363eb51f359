"""Seeded random SQL queries, over three small tables."""

import os
import random
import re

TEXTS = ["pear", "", "a stone", "a stone wall", "the long road that winds along a quiet river"]
TEXTS += ["the long road home, " * 9, "Ünï", "pear tree"]
SINGLE, PAIR = ["Is {0} good?", "Old? {0}"], ["Is {0} like {1}?", "Does {1} need {0}?"]
SEEDS = int(os.environ.get("SPANWISE_TEST_SEEDS", "4"))


class Queries:
    """A call is written «kind|template|values»."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def fill(self, *connections):
        """Gives each the same tables."""
        texts, pick = [*TEXTS, None], self.pick
        for table, count in (("t1", 14), ("t2", 7), ("t3", 4)):
            rows = [(i, pick([0, 1, 2, None]), pick(texts), pick(texts[:4])) for i in range(count)]
            for con in connections:
                con.execute(f"CREATE TABLE {table}(id INT, k INT, x VARCHAR, y VARCHAR)")
                con.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", rows)

    def call(self, kind, tables):
        count = self.pick([1, 2, 2] if len(tables) > 1 else [1, 1, 1, 2])
        chosen = self.random.sample(tables * (2 if len(tables) == 1 else 1), count)
        values = ", ".join(f"{table}.{self.pick('xxy')}" for table in chosen)
        return f"«{kind}|{self.pick(SINGLE if count == 1 else PAIR)}|{values}»"

    def cheap(self, tables):
        a, b = self.pick(tables), self.pick(tables)
        return self.pick(
            [
                f"{a}.k = {b}.k",
                f"{tables[0]}.k = {tables[-1]}.k",
                f"{a}.k IS NOT DISTINCT FROM {b}.id",
                f"{a}.id <= {b}.id",
                f"{a}.id % 3 > 0",
                f"{a}.id IN (SELECT k * 2 FROM t3)",
                f"{a}.id NOT IN (SELECT id FROM t3 WHERE k = 1)",
                f"{a}.k < (SELECT max(k) FROM t2)",
            ]
        )

    def condition(self, tables, depth=2):
        def part():
            return self.condition(tables, depth - 1)

        leaves = [
            lambda: self.call("if", tables),
            lambda: self.call("if", tables),
            lambda: f"{self.call('score', tables)} > 0.1",
            lambda: self.cheap(tables),
        ]
        branches = [
            lambda: f"({part()} OR {part()})",
            lambda: f"({part()} AND {part()})",
            lambda: f"NOT ({part()})",
            lambda: f"coalesce({part()}, {part()})",
            lambda: f"CASE WHEN {part()} THEN {part()} ELSE {part()} END",
        ]
        return self.pick(leaves * 2 + branches * (depth > 0))()

    def conjuncts(self, tables, most=3):
        return " AND ".join(self.condition(tables) for _ in range(self.random.randint(1, most)))

    def on(self, tables):
        """DuckDB takes no subquery in the condition of an outer join."""
        while "SELECT" in (text := self.conjuncts(tables)):
            pass
        return text

    def source(self, name):
        table = self.pick(["t1", "t1", "t2", "t2", "t3", "shared"])
        return self.pick(
            [
                *[f"{table} {name}"] * 5,
                f"(FROM {table} s WHERE {self.conjuncts(['s'], 2)}) {name}",
                f"(SELECT id, coalesce(k, 1) AS k, y AS x, x AS y FROM {table} s"
                f" WHERE {self.condition(['s'])}) {name}",
                f"(SELECT id, ({self.condition(['s'])})::INT AS k, x, y FROM {table} s) {name}",
                f"(FROM {table} UNION ALL FROM t3 s WHERE {self.condition(['s'])}) {name}",
                f"(FROM {table} WHERE id % 99 = 98) {name}",
            ]
        )

    def exists(self, tables):
        inner = f"FROM {self.source('e')} WHERE {self.on([self.pick(tables), 'e'])}"
        return f"{self.pick(['', 'NOT '])}EXISTS ({inner})"

    def guarded(self, tables):
        def subquery():
            seen = self.pick([["e"], [self.pick(tables), "e"]])
            rows = f"FROM {self.source('e')} WHERE {self.on(seen)}"
            return self.pick(
                [
                    f"EXISTS ({rows})",
                    f"(SELECT max({self.call('score', seen)} + e.id * 0) {rows}) > 0.1",
                    f"(SELECT count(*) {rows}) = 0",
                    f"{tables[0]}.k IN (SELECT e.k {rows})",
                ]
            )

        test, first, second = self.condition(tables, 1), subquery(), subquery()
        return self.pick(
            [
                f"({test} OR {first} OR {second})",
                f"({first} AND {test} OR {second})",
                f"coalesce({test}, {first})",
                f"CASE WHEN {test} THEN {first} ELSE {second} END",
            ]
        )

    def query(self):
        tables, body = ["a"], self.source("a")
        for name in "bc"[: self.pick([0, 1, 1, 1, 2, 2])]:
            kind = self.pick(["", "", "", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI", "CROSS"])
            body += f" {kind} JOIN {self.source(name)}"
            body += "" if kind == "CROSS" else f" ON {self.on([*tables, name])}"
            tables += [] if kind in ("SEMI", "ANTI") else [name]
        where = [self.conjuncts(tables), self.exists(tables), self.exists(tables)]
        where = [text for text in where if self.random.random() < 0.3]
        body += f" WHERE {self.pick([' AND ', ' AND ', ' OR ']).join(where or ['true'])}"
        ids = ", ".join(f"{table}.id, {table}.k" for table in tables)
        places = ", ".join(str(i + 1) for i in range(2 * len(tables)))
        return f"WITH shared AS (FROM t2 s WHERE {self.condition(['s'])}) " + self.pick(
            [
                f"SELECT {ids} FROM {body}",
                f"SELECT {ids}, {self.condition(tables)}, {self.call('score', tables)} FROM {body}",
                f"SELECT {ids}, {self.exists(tables)} FROM {body}",
                f"SELECT {ids}, {self.guarded(tables)}, {self.guarded(tables)} FROM {body}",
                f"SELECT {ids} FROM {body} AND {self.guarded(tables)}",
                f"SELECT CASE WHEN a.id < 3 THEN u END, a.k = 1 OR u AND v FROM (SELECT *,"
                f" {self.call('if', ['s'])} u, {self.call('if', ['s'])} v FROM t1 s) a",
                f"SELECT {ids} FROM {body} ORDER BY {places} LIMIT 3 OFFSET 1",
                f"SELECT count(*) FROM (SELECT {ids} FROM {body} LIMIT 4)",
                f"SELECT a.k, max({self.call('score', tables)}),"
                f" count(*) FILTER ({self.call('if', tables)}) FROM {body} GROUP BY 1",
            ]
        )


def spell(query, score, verdict):
    def call(match):
        kind, template, values = match[1].split("|")
        return (verdict if kind == "if" else score).format(f"'{template}'", values)

    return re.sub("«(.*?)»", call, query)


def with_calls(query, threshold):
    prompt = "PROMPT({}, {})"
    return spell(query, f"AI.SCORE({prompt})", f"AI.IF({prompt}, threshold => {threshold!r})")
