"""Each bad model or query gets one line that names its cause, through both commands."""

import json
import re
import resource
import shutil

import pytest

from doors import ASK, TINY, failure


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def both(*options, **keywords):
    return [
        failure("sql", ASK, *options, **keywords),
        failure("run", "-", *options, stdin=b'(g (user "Hi") :max_tokens 2)', **keywords),
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "neither a folder"),
        (edit_config(model_type="mamba", architectures=["MambaForCausalLM"]), "mamba"),
        (truncate, "model.safetensors"),
        (edit_config(intermediate_size=256), "shape"),
        (edit_config(num_hidden_layers=9), "layers."),
        (lambda folder: (folder / "model.safetensors").unlink(), "safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
    ],
    ids=["missing", "family", "truncated", "shape", "layers", "weights", "config", "tokenizer"],
)
def test_a_bad_model(tmp_path, spoil, cause):
    spoil(shutil.copytree(TINY, tmp_path / "model"))
    for line in both("--model", str(tmp_path / "model")):
        assert cause in line


def test_a_model_too_large_for_memory(tmp_path):
    """The weights file is consistent and long, but sparse."""
    folder = shutil.copytree(TINY, tmp_path / "model")
    mlp_width, huge = json.loads((folder / "config.json").read_text())["intermediate_size"], 2**18
    data = (folder / "model.safetensors").read_bytes()
    tensors = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    tensors.pop("__metadata__", None)
    end = 0
    for name, tensor in tensors.items():
        size = tensor["data_offsets"][1] - tensor["data_offsets"][0]
        if ".mlp." in name:
            tensor["shape"][".down_proj." in name] = huge
            size = size // mlp_width * huge
        tensor["data_offsets"] = [end, end := end + size]
    header = json.dumps(tensors).encode().ljust(2**16)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    edit_config(intermediate_size=huge)(folder)

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    for line in both("--model", str(folder), "--set", "precision=f32", preexec_fn=limit):
        assert "memory" in line


def test_the_buffers_of_a_step_count_against_the_memory(tmp_path):
    """With so wide an MLP, those of 32,768 tokens take 69 GB. Nothing is loaded."""
    folder = shutil.copytree(TINY, tmp_path / "model")
    edit_config(intermediate_size=2**18)(folder)

    def needed_gb(step_tokens):
        options = ["--model", str(folder), "--set", f"step_tokens={step_tokens}"]
        line = failure("sql", ASK, *options, preexec_fn=limit)
        return float(re.search(r"it needs ([\d.]+) GB", line)[1])

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    assert needed_gb(32768) - needed_gb(16384) > 34


def test_a_placeholder_with_no_value_needs_no_model():
    query = "SELECT AI.IF(PROMPT('Is {0} like {1}?', x)) FROM (VALUES ('a')) v(x)"
    assert "{1}" in failure("sql", query, "--model", "./missing")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (b'(g (user "a")', "line 1"),
        (b'{"g": {"input": {"usr": "a"}}}', "usr"),
        (b'(g (user "\xff"))', "UTF-8"),
        (b"", "empty"),
    ],
)
def test_a_malformed_query_needs_no_model(query, cause):
    assert cause in failure("run", "-", "--model", "./missing", stdin=query)


def test_a_prompt_longer_than_the_context():
    query = "SELECT AI.IF(PROMPT('Is it long? {0}', 'Ünë ' || repeat('é word ', 9000)))"
    line = failure("sql", query, "--model", TINY)
    assert "Ünë" in line and "tokens" in line
    query = f'(g (user "{"word " * 9000}"))'
    assert "tokens" in failure("run", "-", "--model", TINY, stdin=query.encode())
