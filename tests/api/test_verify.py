import traceback
from types import SimpleNamespace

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
from packing.core.tokens import Packs
from packing.engine.checks.model import CheckedModel
from packing.engine.loading.blueprint import Blueprint
from packing.model import devices
from packing.model.attention.sdpa import sdpa
from packing.model.attention.varlen import KERNELS, VARLEN_ATTENTION, LayerSetting
from packing.model.heads.base import CHUNK_LOGITS, LogitMap
from packing.model.packed import PackedModel
from packing.model.structure import set_attention
from packing.model.weights.adapter_settings import Adapter
from packing.planner.gpus import GPUS
from packing.planner.tracing.meter import Meter
from packing.planner.tracing.small_model import copy_model
from packing.training.verification import compare
from packing.training.verification.passes import PassRunner
from tests.formats.chats import chat_config, exchange, jsonl
from tests.model.tiny import CPU, random_batch
from tests.support import config_of, sentences


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_passes_and_its_control_differs(model, corpus, dtype):
    result = packing.verify(config_of(model, corpus), f"model.dtype={dtype}")
    assert result["dtype"] == dtype and len(result["lengths"]) > 1 and min(result["tokens_per_s"].values()) > 0
    for name in ("logits", "gradient"):
        assert result["differences"][name] < result["tolerances"][name] < result["control"][name]
    assert "control" in result._repr_html_()


def test_long_chats_are_shortened_around_their_targets(model, tmp_path, monkeypatch):
    monkeypatch.setitem(compare._MOST_TOKENS, "cpu", 40)
    chats = jsonl(tmp_path / "a.jsonl", [{"messages": exchange(text * 9, "a dog")} for text in sentences(9)])
    result = packing.verify(chat_config(model, chats, packing="none"))
    assert result["shortened"] and sum(result["lengths"]) <= 42


def test_a_leak_that_only_real_lengths_show_fails_the_command(model, corpus, tmp_path, monkeypatch):
    def leaky(query, key, value, segments, options):
        callers = [frame.name for frame in traceback.extract_stack()]
        leaks = len(query) > 40 and "run_packed" in callers  # not in the check before it
        return sdpa(query, key, value, random_batch([len(query)]).segments if leaks else segments, options)

    monkeypatch.setitem(KERNELS, "sdpa", leaky)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_of(model, corpus, train={"share_prefixes": False})))
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "config.yaml")])
    assert result.exit_code == 1 and "FAILED: the difference in logits" in result.stdout
    with pytest.raises(PackingError, match="Verification failed"):
        packing.verify(tmp_path / "config.yaml")


def test_emulated_products_are_rounded_once_to_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "compute_dtype", lambda *_: torch.float32)
    left, right = torch.randint(-60, 60, (2, 40, 40), generator=torch.Generator().manual_seed(0)).bfloat16()
    with devices.emulated(CPU, torch.bfloat16):
        result = left @ right
    exact = left.double() @ right.double()
    assert result.dtype == torch.bfloat16 and torch.equal(result, exact.bfloat16()) and (result != exact).any()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, Adapter()], ids=["full_8b", "lora"])
def test_verifying_an_8b_model_takes_under_30_gb(monkeypatch, adapter):
    """On tensors without values, with the longest documents that a GPU is given."""
    dtype = torch.bfloat16
    meter = Meter(GPUS["H100"], "flash4")
    skeleton = Blueprint(shape("Qwen3-8B", num_hidden_layers=3), adapter=adapter).skeleton()
    ids = np.ones(4096, np.int32)
    labels = ids.copy()
    labels[[0, 4000, 4048]] = -100
    pack = Packs.of(ids, labels, np.array([4000, 48, 48]))
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", CHUNK_LOGITS["cuda"])
    monkeypatch.setattr(compare, "_MOST_TRAINED_WEIGHTS", 1e9)  # so that these three layers are treated as all 36 are
    monkeypatch.setattr(FakeTensor, "item", lambda _: 1.0)
    monkeypatch.setattr(FakeTensor, "tolist", lambda values: [1.0] * len(values))
    prepared = SimpleNamespace(isolation=SimpleNamespace(unused_parameters=False))
    monkeypatch.setattr(FakeTensor, "cpu", lambda logits: logits[:, :1].clone())  # so they leave the device
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = copy_model(skeleton, lambda weight: torch.empty(weight.shape))
        compare.fit_on_one_device(model, dtype)
        packed = PackedModel(model).eval()
        packed.logit_map = LogitMap()
        for layer in model.model.layers:
            layer.self_attn.packing_setting = LayerSetting("flash4", None)
        set_attention(model, VARLEN_ATTENTION)
        meter.track(*model.parameters())
        runner = PassRunner(packed, CheckedModel(prepared), CPU, dtype)
        with meter.recording():
            passes = [runner.run_separately(pack), runner.run_packed(pack)]
    # Each of the other 33 layers adds its weights, its input, and the gradients of three passes.
    layer = sum(weight.nbytes * (1 + 3 * weight.requires_grad) for weight in model.model.layers[1].parameters())
    peak = meter.spans[0].peak + 33 * (layer + 4096 * 4096 * 4)
    assert len(passes[0].gradients) > 20 and 16.4e9 < peak < 30e9
