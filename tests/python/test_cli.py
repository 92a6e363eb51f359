import csv
import io
import json
import os
import pty
import re
import resource
import signal
import subprocess
from decimal import Decimal

import duckdb
import pytest

import spanwise
from doors import ASK, ROOT, SMOL, SPANWISE, TINY, cli, failure, output

VALUES = """SELECT 12345678901234567890.123456789::DECIMAL(38, 9) AS exact,
  DATE '2020-01-02' AS day, NULL AS nothing, '' AS empty, e'é,"NaN"\\nb' AS text, [1, 2] AS list,
  'nan'::DOUBLE AS odd"""
HELLO = b'(g (user "Hello") :max_tokens 5 :temperature 0)'


def test_version():
    assert cli("--version").stdout == f"spanwise {spanwise.__version__}\n"


def test_json_is_valid_and_exact():
    text = output("sql", VALUES, "--format", "json")
    assert json.loads(text, parse_float=Decimal, parse_constant=pytest.fail) == [
        {
            "exact": Decimal("12345678901234567890.123456789"),
            "day": "2020-01-02",
            "nothing": None,
            "empty": "",
            "text": 'é,"NaN"\nb',
            "list": [1, 2],
            "odd": "NaN",
        }
    ]
    assert output("sql", "SELECT 1 WHERE false", "--format", "json") == "[]\n"


def test_csv_is_what_duckdb_writes(tmp_path):
    duckdb.sql(VALUES).write_csv(str(tmp_path / "theirs.csv"))
    assert output("sql", VALUES, "--format", "csv") == (tmp_path / "theirs.csv").read_text()


def test_table():
    query = "FROM (VALUES (1, e'a\\nb'), (NULL, '日本' || chr(27))) v(n, text)"
    expected = "n    | text\n-----+---------\n1    | a\n     | b\nNULL | 日本\\x1b\n"
    assert output("sql", query) == expected


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_no_row_or_value_is_cut(form):
    query = "SELECT range AS n, repeat('x', 300) AS x FROM range(5000) ORDER BY n DESC"
    text = output("sql", query, "--format", form)
    assert re.findall(r"(\d+)\D+?x{300}", text) == [str(n) for n in reversed(range(5000))]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.parquet"])
def test_output_files(tmp_path, name):
    done = cli("sql", "SELECT range AS n FROM range(3)", "-o", name, cwd=tmp_path)
    assert done.stdout == "" and done.stderr.startswith("3 rows")
    failure("sql", "SELECT error('no')", "-o", name, cwd=tmp_path)
    assert duckdb.sql(f"FROM '{tmp_path / name}'").fetchall() == [(0,), (1,), (2,)]
    assert os.listdir(tmp_path) == [name]


def test_a_script_prints_its_last_result_and_counts_every_statement(tmp_path):
    (tmp_path / "q.sql").write_text(
        "\ufeffCREATE TABLE t AS SELECT AI.IF('a;', threshold => 0) AS yes;\r\n"
        "SELECT AI.IF('b'); FROM t -- last\n; CREATE TABLE u (n INT); -- end"
    )
    options = ["--db", "db", "--format", "csv", "--stats", "stats", "--set", f"model={TINY}"]
    assert output("sql", "-f", "q.sql", *options, cwd=tmp_path) == "yes\ntrue\n"
    figures = json.loads((tmp_path / "stats").read_text())
    assert figures["model_calls"] == 2
    assert 0 < figures["fresh_tokens"] <= figures["requested_tokens"]
    assert output("sql", "-f", "-", *options, cwd=tmp_path, stdin=b"FROM u") == "n\n"


def test_a_table_can_come_down_a_pipe():
    query = "FROM read_csv('/dev/stdin')"
    assert output("sql", query, "--format", "csv", stdin=b"a,b\n1,2\n") == "a,b\n1,2\n"


def test_run_agrees_with_python(tmp_path):
    expected = spanwise.Engine(model=TINY).run(HELLO.decode())
    assert output("run", "-", "--model", TINY, stdin=HELLO) == expected.text + "\n"
    options = ["--model", TINY, "--format", "json", "--stats", str(tmp_path / "stats")]
    result = json.loads(output("run", "-", *options, stdin=HELLO))
    assert result["text"] == result["generations"][0]["text"] == expected.text
    assert result["stats"] == json.loads((tmp_path / "stats").read_text())
    assert result["stats"].keys() == expected.stats.keys()


def test_the_examples_run(tmp_path):
    options = ["--model", SMOL, "--stats", str(tmp_path / "stats")]
    text = output("sql", "-f", "examples/lost_cards.sql", "--format", "csv", *options, cwd=ROOT)
    assert next(csv.reader(io.StringIO(text))) == ["text", "label"]
    assert json.loads((tmp_path / "stats").read_text())["model_calls"] == 36
    assert output("run", "examples/email.span", *options, cwd=ROOT).strip()
    assert json.loads((tmp_path / "stats").read_text())["model_calls"] == 5


def test_the_progress_bar_covers_the_whole_query(tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("x\n" + "".join(f"this is thing number {n:06}\n" for n in range(50000)))
    terminal, its_end = pty.openpty()
    command = [*SPANWISE, "sql", f"SELECT AI.IF(x) FROM '{rows}'", "--model", SMOL]
    with subprocess.Popen(command, stderr=its_end) as child:
        os.close(its_end)
        try:
            seen = ""
            while not (bar := re.search(r"of ~([\d,]+) rows, [\d,]+ tokens/s, .+? left", seen)):
                seen += os.read(terminal, 4096).decode()
        finally:
            child.kill()
            os.close(terminal)
    assert int(bar[1].replace(",", "")) == pytest.approx(50000, rel=0.2)


def test_a_closed_pipe_is_quiet():
    command = [*SPANWISE, "sql", "FROM range(100000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "COMMAND"),
        (["sql"], "no SQL statement"),
        (["sql", ""], "no SQL statement"),
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "FROM 'missing.csv'"], "missing.csv"),
        (["sql", "FROM args"], "does not exist"),
        (["sql", "-f", "missing.sql"], "missing.sql: No such file"),
        (["sql", b"SELECT '\xff'"], "not valid UTF-8"),
        (["sql", ASK, "--set", "threads"], "NAME=VALUE"),
        (["sql", ASK, "--set", "database=x"], 'no setting "database"'),
        (["sql", ASK, "--set", "precision=int3"], "precision must be one of"),
        (["sql", ASK, "-o", "a.xlsx"], ".parquet"),
        (["sql", ASK, "-o", "missing/a.csv"], "Cannot write"),
        (["sql", ASK, "--stats", "missing/a"], "Cannot write"),
        (["sql", "SET threads = 1", "-o", "a.csv"], "no result"),
        (["sql", "SELECT 1", "--db", "missing/db"], "missing/db"),
        (["run", "missing.span"], "missing.span: No such file"),
    ],
)
def test_bad_arguments(tmp_path, args, cause):
    assert cause in failure(*args, cwd=tmp_path)


def test_an_output_keeps_its_mode_and_its_link_and_leaves_nothing_beside_it(tmp_path):
    (tmp_path / "far/.rows.csv.killed.spanwise").mkdir(parents=True)
    file, link = tmp_path / "far/rows.csv", tmp_path / "link.csv"
    file.touch(0o600)
    link.symlink_to(file)
    output("sql", "SELECT 1 AS a", "-o", link)
    assert link.is_symlink() and (file.read_text(), file.stat().st_mode & 0o777) == (
        "a\n1\n",
        0o600,
    )
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("option", "name"), [("-o", "a.csv"), ("-o", "a.parquet"), ("--stats", "a.json")]
)
def test_a_file_with_no_room_is_named(tmp_path, option, name):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    query = "FROM range(9999)" if option == "-o" else "SET threads = 1"
    line = failure("sql", query, option, tmp_path / name, preexec_fn=limit)
    assert line == f"Error: Cannot write {tmp_path / name}: File too large.\n"


def test_a_file_of_statements_needs_its_option():
    assert "-f /some/query.sql" in failure("sql", "/some/query.sql")


def test_a_long_line_of_a_file_is_not_shown_whole(tmp_path):
    (tmp_path / "long.csv").write_text("a,b\n1," + "word " * 500_000 + "\n")
    line = failure("sql", f"FROM '{tmp_path}/long.csv'")
    assert "max_line_size" in line and len(line) < 2000
