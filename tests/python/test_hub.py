"""Hub names, against a stand-in for Hugging Face on this machine."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from doors import ASK, ROOT, SPANWISE, TINY, failure, output


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        path = self.server.root / name / rest.partition("/")[2]
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if data else 404)
        if not data and not self.server.is_mirror:
            known = (self.server.root / name).is_dir()
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            if self.server.stall and path.suffix == ".safetensors":
                self.server.stalled.set()
                with contextlib.suppress(ConnectionResetError):
                    self.rfile.read()
                self.server.hung_up.set()
            else:
                self.wfile.write(data)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.stall = tmp_path / "hub", [], False
        server.is_mirror = False
        server.stalled, server.hung_up = threading.Event(), threading.Event()
        server.model = shutil.copytree(TINY, server.root / "org/model")
        server.env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def weights_asked_for(hub):
    return [path for path in hub.requests if "safetensors" in path]


@pytest.mark.parametrize("family", ["llama", "llama3"], ids=["one_file", "sharded"])
def test_files_come_when_they_are_needed_and_once(hub, family):
    folder = str(ROOT / "tests/fixtures/models" / family)
    shutil.copytree(folder, hub.root / "org/tiny")
    choose = "SET spanwise_model = 'org/tiny';"
    output("sql", f"{choose} PREPARE p AS {ASK}", env=hub.env)
    assert hub.requests == []
    output("sql", f"{choose} EXPLAIN {ASK}", env=hub.env)
    output("sql", f"{choose} SELECT AI.COUNT_TOKENS(AI.PROMPT_TEXT('a'))", env=hub.env)
    assert hub.requests and not weights_asked_for(hub)
    expected = output("sql", ASK, "--model", folder)
    assert output("sql", choose + ASK, env=hub.env) == expected
    assert not any("expected.json" in path for path in hub.requests)
    hub.requests.clear()
    assert output("sql", ASK, "--model", "org/tiny", env=hub.env) == expected
    output("run", "-", "--model", "org/tiny", env=hub.env, stdin=b'(g (user "a") :max_tokens 1)')
    assert hub.requests == []


def test_a_folder_wins(hub):
    output("sql", ASK, "--model", "org/model", env=hub.env, cwd=hub.root)
    assert hub.requests == []


def test_an_unknown_name(hub):
    line = failure("sql", ASK, "--model", "org/unknown", env=hub.env)
    assert "org/unknown" in line and "no public model" in line


def test_an_unknown_family_is_refused_before_its_weights_come(hub):
    config = json.loads(Path(TINY, "config.json").read_text()) | {"model_type": "mamba"}
    (hub.model / "config.json").write_text(json.dumps(config))
    assert "mamba" in failure("sql", ASK, "--model", "org/model", env=hub.env)
    assert not weights_asked_for(hub)


def test_a_model_without_safetensors(hub):
    (hub.model / "model.safetensors").rename(hub.model / "pytorch_model.bin")
    assert "safetensors" in failure("sql", ASK, "--model", "org/model", env=hub.env)


def test_a_mirror_that_gives_no_error_codes(hub):
    hub.is_mirror = True
    folder = shutil.copytree(ROOT / "tests/fixtures/models/llama3", hub.root / "org/sharded")
    for name, source in (("org/model", TINY), ("org/sharded", folder)):
        found = output("sql", ASK, "--model", name, env=hub.env)
        assert found == output("sql", ASK, "--model", source)
    assert "config.json" in failure("sql", ASK, "--model", "org/nothing", env=hub.env)


def test_offline(hub):
    env = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert "offline" in failure("sql", ASK, "--model", "org/model", env=env).lower()
    assert hub.requests == []


@pytest.mark.parametrize("args", [["sql", ASK], ["run", str(ROOT / "examples/email.span")]])
def test_ctrl_c_ends_a_download(hub, args):
    hub.stall = True
    command = [*SPANWISE, *args, "--model", "org/model"]
    with subprocess.Popen(command, env=hub.env, stderr=subprocess.PIPE) as child:
        try:
            assert hub.stalled.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[1] == b"Interrupted.\n"
            assert child.returncode == 130
            assert hub.hung_up.wait(30)
        finally:
            child.kill()
