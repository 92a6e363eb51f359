"""`spanwise serve`, and the manual's examples."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from samples import ASK, BERT, CHAT, EXECUTE, HELLO, PREPARE

from doors import OTHER_TINY, ROOT, SPANWISE, TINY, failure
from servers import answer, call, environment, refusal, serve
from spanwise import g, retrieve

SERVE = [*SPANWISE, "serve"]


@pytest.fixture
def offline(tmp_path):
    """An environment whose Hugging Face cache has one model, and which downloads nothing."""
    repository = tmp_path / "hub/models--org--model"
    shutil.copytree(TINY, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    return {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}


def test_it_becomes_the_server_with_its_flags(offline, corpus):
    flags = ["--extra-model", f"second={OTHER_TINY}", "--embedding-model", BERT]
    flags += ["--api-key", "ann-key", "--api-key", "bo-key", "--corpus", f"notes={corpus}"]
    flags += ["--max-prepared", "1", "--max-body", "2000", "--set", "token_budget=500"]
    times = ["--idle-seconds", "71", "--patience-seconds", "72", "--prepared-seconds", "730"]
    with serve("org/model", *flags, *times, env=offline, program=SERVE) as server:
        url, key = server.url, {"key": "bo-key"}
        command = Path(f"/proc/{server.process.pid}/cmdline").read_text()
        assert command.split("\0")[0].endswith("spanwise-server") and "-key" not in command
        assert "\0".join(times) in command
        refusal(url, "/v1/models", status=401)
        models = answer(url, "/v1/models", key="ann-key")["data"]
        assert [model["id"] for model in models][:2] == ["org/model", "second"]
        for path in ("org/model", "org%2Fmodel"):
            assert answer(url, f"/v1/models/{path}", **key)["id"] == "org/model"
        answer(url, EXECUTE, g(retrieve("notes", "cats"), max_tokens=1), **key)
        assert [call(url, PREPARE, ASK, **key).status for _ in range(2)] == [200, 429]
        refusal(url, CHAT, " " * 2001, status=413, **key)
        long = {"messages": HELLO, "ignore_eos": True}
        assert "token_budget" in refusal(url, CHAT, long, **key)["message"]
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_it_serves_without_the_default_embedding_model(offline):
    with serve(TINY, env=offline, program=SERVE) as server:
        assert server.log[0].startswith("Serving without embeddings")
        answer(server.url, CHAT, {"model": TINY, "messages": HELLO, "max_tokens": 1})
        assert call(server.url, "/v1/embeddings", {"input": "a"}).status in (400, 404)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "embedding_model=org/absent"], "org/absent"),
        (["--extra-model", "./absent"], "./absent"),
        (["--api-key", "a,b"], "comma"),
        (["--embedding-model", BERT, "--host", "0.0.0.0"], "--no-auth"),
    ],
    ids=["embedder", "model", "key", "host"],
)
def test_it_fails_in_one_line(offline, flags, words):
    line = failure("serve", "--model", TINY, "--port", "0", *flags, env=environment(offline))
    assert words in line


def examples(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(f"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_manuals_examples_run(offline, capsys):
    [start], *requests = (block.splitlines() for block in examples("server.md", "sh"))
    program, command, flag, name = shlex.split(start)
    assert (program, command, flag) == ("spanwise", "serve", "--model")
    with serve(f"{name}={TINY}", env=offline, program=SERVE) as server:

        def here(code):
            assert "http://localhost:8000" in code
            return code.replace("http://localhost:8000", server.url)

        curls = ["\n".join(lines) for lines in requests if lines[0].startswith("curl")]
        assert len(curls) == 2
        for code in curls:
            done = subprocess.run(here(code), shell=True, capture_output=True, text=True)
            assert '"generations"' in done.stdout and '"error":{' not in done.stdout, done.stdout
        [chat] = examples("server.md", "python")
        exec(here(chat), names := {})
        assert names["reply"].choices[0].message.content in capsys.readouterr().out
        [client] = [code for code in examples("python.md", "python") if "Client(" in code]
        exec(here(client), names := {})
        assert len(names["results"]) == 2


def test_the_deployments_arguments_start_a_server(offline):
    """It has never met a cluster. This keeps its flags, key and probes those of the program."""
    deployment = next(yaml.safe_load_all((ROOT / "deploy/llm-d.yaml").read_text()))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    env = offline | {variable["name"]: "secret" for variable in container["env"]}
    ours = ["--model", TINY, "--host", "127.0.0.1", "--port", "0", "--set", "kv_memory=16MB"]
    with serve(TINY, *container["args"], *ours, env=env, program=SERVE) as server:
        for probe in ("startupProbe", "readinessProbe"):
            answer(server.url, container[probe]["httpGet"]["path"])
        refusal(server.url, "/v1/models", status=401)
