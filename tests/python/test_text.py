"""The tokenizer against `tokenizers`, and the chat layouts against `apply_chat_template`."""

import random
import shutil
import sys
from pathlib import Path

import pytest

import spanwise

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from fixtures import texts
from fixtures.pipelines import FIXTURES, PIPELINES


@pytest.fixture(scope="module", params=[*PIPELINES, *texts.REAL_MODELS.values()])
def model(request):
    name = request.param
    return FIXTURES / "models" / name if name in PIPELINES else texts.download(name)


@pytest.fixture(scope="module")
def engine(model):
    return spanwise.Engine(model=str(model))


@pytest.fixture(scope="module")
def oracle(model):
    return texts.plain_tokenizer(model)


def ids(oracle, text):
    return oracle.encode(text, add_special_tokens=False).ids


def assert_chats_agree(engine, model):
    prompt = texts.chat_oracle(model)
    generator = random.Random(3)
    for chat in (texts.random_chat(generator) for _ in range(200)):
        assert engine.chat_prompt(chat) == prompt(chat), chat


def test_generated_unicode(engine, oracle):
    generator = random.Random(1)
    for text in (*texts.AWKWARD, *(texts.random_text(generator) for _ in range(2000))):
        assert engine.tokenize(text) == ids(oracle, text), ascii(text)


@pytest.mark.parametrize("unit", ["a", "the", " ", " \n", "7", "\u0301\u0323"], ids=ascii)
def test_long_runs(engine, oracle, unit):
    text = "a" + unit * 5000 + "z"
    assert engine.tokenize(text) == ids(oracle, text)


def test_decoding_any_tokens(engine, oracle):
    generator = random.Random(2)
    for _ in range(1000):
        # The low ids are single bytes, which seldom make whole characters.
        run = [generator.randrange(20, 400) for _ in range(6)]
        assert engine.detokenize(run) == oracle.decode(run), run


@pytest.mark.parametrize("family", PIPELINES)
def test_a_sample_of_all_code_points(family, tmp_path):
    probe = texts.probe_model(family, tmp_path / family)
    text = texts.probe_text([*range(0x400), *range(0x400, 0x32400, 37)])
    assert spanwise.Engine(model=str(probe)).tokenize(text) == ids(
        texts.plain_tokenizer(probe), text
    )


def test_chats(engine, model):
    assert_chats_agree(engine, model)


@pytest.mark.parametrize(
    ("family", "template"), [("llama3", "llama3.0"), ("qwen3", "qwen3-instruct")]
)
def test_chats_of_variants(family, template, tmp_path):
    model = shutil.copytree(FIXTURES / "models" / family, tmp_path / family)
    shutil.copyfile(FIXTURES / "templates" / f"{template}.jinja", model / "chat_template.jinja")
    assert_chats_agree(spanwise.Engine(model=str(model)), model)
