import traceback

import numpy as np
import pytest
import torch
import yaml
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from typer.testing import CliRunner

import packing
from benchmarks.shapes import shape
from packing.cli import app
from packing.core.errors import PackingError
from packing.engine.loading.blueprint import Blueprint
from packing.model.attention import backends, kernels
from packing.model.attention.varlen import KERNELS, VARLEN_ATTENTION, LayerSetting
from packing.model.heads import cross_entropy as head
from packing.model.packed import PackedModel
from packing.model.structure import set_attention
from packing.model.weights.adapter_settings import Adapter
from packing.planner.gpus import GPUS
from packing.planner.meter import Meter
from packing.planner.tracer import _copied
from packing.training import verification
from tests.formats.chats import chat_config, exchange, jsonl
from tests.model.tiny import CPU, random_batch
from tests.support import config_of, sentences


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_passes_and_its_control_differs(model, corpus, dtype):
    found = packing.verify(config_of(model, corpus), f"model.dtype={dtype}")
    assert found["dtype"] == dtype and len(found["lengths"]) > 1 and min(found["tokens_per_s"].values()) > 0
    for name in ("logits", "gradient"):
        assert found["differences"][name] < found["tolerances"][name] < found["control"][name]
    assert "control" in found._repr_html_()


def test_long_chats_are_shortened_around_their_targets(model, tmp_path, monkeypatch):
    monkeypatch.setitem(verification._MOST_TOKENS, "cpu", 40)
    chats = jsonl(tmp_path / "a.jsonl", [{"messages": exchange(text * 9, "a dog")} for text in sentences(9)])
    found = packing.verify(chat_config(model, chats, packing="none"))
    assert found["shortened"] and sum(found["lengths"]) <= 42


def test_a_leak_that_only_real_lengths_show_fails_the_command(model, corpus, tmp_path, monkeypatch):
    def leaky(query, key, value, segments, options):
        leaks = len(query) > 40 and "together" in [each.name for each in traceback.extract_stack()]  # not in the check
        return kernels.sdpa(query, key, value, random_batch([len(query)]).segments if leaks else segments, options)

    monkeypatch.setitem(KERNELS, "sdpa", leaky)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_of(model, corpus, train={"share_prefixes": False})))
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "config.yaml")])
    assert result.exit_code == 1 and "FAILED: the difference in logits" in result.stdout
    with pytest.raises(PackingError, match="Verification failed"):
        packing.verify(tmp_path / "config.yaml")


def test_emulated_products_are_rounded_once_to_bfloat16(monkeypatch):
    monkeypatch.setattr(backends, "compute_dtype", lambda *_: torch.float32)
    left, right = torch.randint(-60, 60, (2, 40, 40), generator=torch.Generator().manual_seed(0)).bfloat16()
    with backends.emulated(CPU, torch.bfloat16):
        found = left @ right
    exact = left.double() @ right.double()
    assert found.dtype == torch.bfloat16 and torch.equal(found, exact.bfloat16()) and (found != exact).any()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, Adapter()], ids=["full_8b", "lora"])
def test_verifying_an_8b_model_takes_under_30_gb(monkeypatch, adapter):
    """On tensors without values, with the longest documents that a GPU is given."""
    cpu, dtype, meter = torch.device("cpu"), torch.bfloat16, Meter(GPUS["H100"], "flash4")
    skeleton = Blueprint(shape("Qwen3-8B", num_hidden_layers=3), adapter=adapter).skeleton()
    documents = [(np.ones(size, np.int32), np.ones(size, np.int32)) for size in (4000, 48, 48)]
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", head._CHUNK_LOGITS["cuda"])
    monkeypatch.setattr(verification, "_WHOLE_GRADIENT", 1e9)  # so that these three layers are treated as all 36 are
    monkeypatch.setattr(FakeTensor, "item", lambda _: 1.0)
    monkeypatch.setattr(FakeTensor, "cpu", lambda logits: logits[:, :1].clone())  # so they leave the device
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = _copied(skeleton, lambda each: torch.empty(each.shape))
        verification.lighten(model, dtype)
        packed = PackedModel(model).eval()
        packed.logit_map = head.LogitMap()
        for layer in model.model.layers:
            layer.self_attn.packing_setting = LayerSetting("flash4", None)
        set_attention(model, VARLEN_ATTENTION)
        meter.track(*model.parameters())
        runner = verification._Runner(packed, documents, cpu, dtype)
        with meter:
            passes = [runner.separate(), runner.together(True)]
    # Each of the other 33 layers adds its weights, its input, and the gradients of three passes.
    layer = sum(each.nbytes * (1 + 3 * each.requires_grad) for each in model.model.layers[1].parameters())
    peak = meter.spans[0].peak + 33 * (layer + 4096 * 4096 * 4)
    assert len(passes[0].gradient) > 20 and 16.4e9 < peak < 30e9
