"""The `model` keys that change what is loaded, from the config to the export."""

import json

import pytest
import transformers.dynamic_module_utils
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import packing
from packing.core.errors import PackingError
from tests.formats.chats import chat_config, exchange, jsonl
from tests.model.tiny import tiny_model
from tests.support import sentences
from tests.training.ranks import Run, job_of, patch_rank

pytestmark = pytest.mark.slow

CUSTOM_CLASSES = """
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

class {kind}Config(LlamaConfig):
    model_type = "{kind}"

class {kind}Model(LlamaForCausalLM):
    config_class = {kind}Config
"""
REGISTRATION = """
AutoConfig.register("{kind}", {kind}Config)
AutoModelForCausalLM.register({kind}Config, {kind}Model)
"""


def test_overrides_apply_before_the_length_check_and_are_saved(config, tmp_path):
    with pytest.raises(PackingError, match="over the limit"):
        job_of(config, "data.seq_len=8192")
    with pytest.raises(PackingError, match="Did you mean 'max_position_embeddings'"):
        job_of(config, "model.overrides.max_position_embedding=8192")

    config["train"] |= {"max_steps": 1, "packs_per_step": 1}
    Run(config, tmp_path / "run", "data.seq_len=8192", "model.overrides.rope_scaling={type: linear, factor: 2.0}")
    rope = AutoConfig.from_pretrained(packing.export(tmp_path / "run", out=tmp_path / "out")).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 2.0, 10000)


@pytest.mark.parametrize(
    ("kind", "key", "refusal"),
    [
        ("registered", "model.module=my_models", "cannot load"),
        ("remote", "model.trust_remote_code=true", "set model.trust_remote_code=true"),
    ],
    ids=["registered", "remote"],
)
def test_a_custom_architecture_trains_and_exports(config, model, tmp_path, monkeypatch, kind, key, refusal):
    def keep_modules_here(set_attribute=patch_rank):
        set_attribute(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    monkeypatch.chdir(tmp_path)
    keep_modules_here(monkeypatch.setattr)
    tiny_model("llama", vocab_size=320).save_pretrained("base")
    settings = json.loads((tmp_path / "base/config.json").read_text()) | {"model_type": kind}
    if kind == "remote":
        settings["auto_map"] = {"AutoConfig": "code.remoteConfig", "AutoModelForCausalLM": "code.remoteModel"}
        (tmp_path / "base/code.py").write_text(CUSTOM_CLASSES.format(kind=kind))
    else:
        (tmp_path / "my_models.py").write_text((CUSTOM_CLASSES + REGISTRATION).format(kind=kind))
    (tmp_path / "base/config.json").write_text(json.dumps(settings))
    config["model"] |= {"name": "base", "tokenizer": str(model)}
    config["train"]["max_steps"] = 1

    with pytest.raises(PackingError, match=refusal):
        job_of(config)
    Run(config, tmp_path / "run", key, ranks=2, before=keep_modules_here)
    exported = packing.export(tmp_path / "run", out=tmp_path / "out")
    assert type(AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=True)).__name__ == f"{kind}Model"


def test_a_base_model_given_a_template_learns_to_stop(model, tmp_path):
    rows = [{"messages": exchange(text, "a red bird")} for text in sentences(64, longest=4)]
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", rows), "phi3", seq_len=256)
    config["train"] = {"max_steps": 60, "packs_per_step": 1, "lr": 1e-2}
    exported = packing.export(Run(config, tmp_path / "run").folder, out=tmp_path / "out")

    tokenizer = AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer.apply_chat_template(exchange("7 the cat"), add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(exported).generate(**prompt, max_new_tokens=40)
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "a red bird<|end|>"
