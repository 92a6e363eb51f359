import json

import pytest

import spanwise
from doors import ROOT, SMOL

EXPECTED = json.loads((ROOT / "tests/fixtures/smollm2-135m.json").read_text())


def test_f32_logits_agree_with_transformers():
    assert len(EXPECTED["logits"]) == 4
    with spanwise.Engine(model=SMOL, precision="f32") as engine:
        for position, expected in EXPECTED["logits"].items():
            logits = engine.logits(EXPECTED["tokens"][: int(position) + 1])
            assert [logits[i] for i in EXPECTED["ids"]] == pytest.approx(expected, abs=1e-3)


def test_int8_logits_are_the_same_to_the_bit_in_any_steps():
    with spanwise.Engine(model=SMOL, threads=1) as engine:
        whole = engine.logits(EXPECTED["tokens"])
    with spanwise.Engine(model=SMOL, threads=2, step_tokens=7) as engine:
        engine.logits(EXPECTED["tokens"][:30] + [5] * 20)
        assert engine.logits(EXPECTED["tokens"]) == whole
