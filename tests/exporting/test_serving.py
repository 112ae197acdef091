"""An export says what it is not good for."""

import pytest
from safetensors.torch import load_file

import packing
from tests.support import config_of
from tests.training.ranks import Run


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"lora": {"rank": 2}}, None),
        ({"lora": {"rank": 2}, "add_tokens": ["<new>"]}, "trained token rows"),
        ({"lora": {"rank": 2, "modules_to_save": ["norm"], "dora": True}}, "trained whole and DoRA"),
    ],
)
def test_an_adapter_has_only_lora_matrices_or_names_the_way_to_vllm(
    model, corpus, tmp_path, capsys, settings, obstacle
):
    run = Run(config_of({"name": str(model)} | settings, corpus, train={"max_steps": 1}), tmp_path / "run")
    packing.export(run.folder, out=tmp_path / "out", adapter=True)
    notices = " ".join(capsys.readouterr().err.split())
    names = load_file(tmp_path / "out/adapter_model.safetensors")
    is_plain = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in names)
    assert is_plain == (obstacle is None) == ("vLLM" not in notices)
    if obstacle:
        assert obstacle in notices and "Serve the merged model" in notices
