import pytest
from transformers import AutoTokenizer

from benchmarks.families import family_model
from tests.formats.chats import exchange, jsonl
from tests.support import config_of, sentences


@pytest.fixture
def config(model, corpus):
    """Four steps of the tiny Llama on text."""
    train = {"packs_per_step": 4, "max_steps": 4, "lr": 3e-3, "schedule": "constant", "warmup": 0}
    return config_of(model, corpus, train=train)


@pytest.fixture
def chat_file(tmp_path):
    """Short chats that all have the answer "a red bird"."""
    rows = [{"messages": exchange(text, "a red bird")} for text in sentences(300, longest=4)]
    return jsonl(tmp_path / "chats.jsonl", rows)


@pytest.fixture
def family_run_config(model, corpus, tmp_path):
    """From a family's name and further `model` keys to a config. The family's model is saved in `tmp_path / "base"`."""

    def make(name, **model_keys):
        family_model(name).save_pretrained(tmp_path / "base")
        AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "base")
        train = {"packs_per_step": 3, "max_steps": 4, "lr": 1e-3, "eval_steps": 1}
        base = {"name": str(tmp_path / "base"), "dtype": "float32", **model_keys}
        return config_of(base, corpus, packing="in_order", holdout=0.1, train=train)

    return make
