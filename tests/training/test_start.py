"""What a worker does before step 1: random weights, downloads, and notices about its network and GPU."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.families import family_config
from benchmarks.shapes import shape
from packing.core.errors import PackingError
from packing.engine import build, hardware
from packing.engine.build import Blueprint
from packing.engine.settings import StepSettings
from packing.model.weights.random_weights import RandomWeights
from packing.training.network import describe_network, first_on_each_node
from tests.model.tiny import CPU, tiny_config
from tests.support import config_of
from tests.training.ranks import Run, on_ranks, weights_of


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "Qwen3-MoE", "gpt-oss", "Qwen3-Next", "Mamba"])
def test_a_layer_at_a_time_gives_weights_like_transformers_own(name):
    config = family_config(name, hidden_size=128) if name != "GPT-2" else family_config(name, n_embd=128)
    random, whole = RandomWeights(Blueprint(config).skeleton(), 0), Blueprint(config).skeleton("cpu")
    assert random.possible()
    made = {key: each for part in range(len(random.parts)) for key, each in random.make(part).items()}
    expected = dict([*whole.named_parameters(), *whole.named_buffers()])
    assert made.keys() == expected.keys() and all(each.is_meta for each in random.tensors.values())
    for key, each in expected.items():
        if torch.equal(each, made[key]) or each.numel() > 1000:
            assert made[key].std().item() == pytest.approx(each.std().item(), rel=0.15, nan_ok=True), key
        assert made[key].isfinite().all()
    assert all(torch.equal(each, made[key]) for key, each in random.make(1).items())


def test_a_weight_that_only_its_constructor_fills_rules_that_out():
    model = Blueprint(tiny_config("llama")).skeleton()
    model.model.layers[1].gate = torch.nn.Parameter(torch.ones(3, device="meta"))
    assert not RandomWeights(model, 0).possible()


def test_from_scratch_has_the_same_weights_in_any_layout_and_no_rank_builds_them_all(model, corpus, tmp_path):
    def forbid_the_whole():
        build.load_whole = None

    scratch = {"name": str(model), "dtype": "float32", "from_scratch": True, "add_tokens": ["<new>"]}
    config = config_of(scratch, corpus, train={"max_steps": 1, "lr": 0})
    Run(config, tmp_path / "whole")
    Run(config, tmp_path / "shards", "train.sharding=fsdp", ranks=2, before=forbid_the_whole)
    whole, shards = (
        {k: e for k, e in weights_of(tmp_path / name).items() if "model/" in k} for name in ("whole", "shards")
    )
    assert whole.keys() == shards.keys() and all(torch.equal(each, shards[key]) for key, each in whole.items())
    assert not torch.equal(*(whole[f"model/model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1)))


def test_each_node_downloads_once(tmp_path):
    def load():
        nodes = ["a", "a", "b"]
        with first_on_each_node(nodes):
            cached = (file := tmp_path / nodes[dist.get_rank()]).exists()
            file.touch()
        return cached

    assert on_ranks(3, load) == [False, True, False]


@pytest.mark.parametrize(
    ("gb_per_s", "group", "warned"), [(300, None, False), (9, None, True), (25, 8, False), (25, None, True)]
)
def test_a_network_that_would_dominate_the_step_is_warned_of(gb_per_s, group, warned):
    settings, nodes = StepSettings(8192, 128, sharding="fsdp", shard_group=group).untuned(), [*"abcd"] * 8
    lines = describe_network(
        Blueprint(shape("Llama-3-8B")).skeleton(), settings, nodes, gb_per_s * 1e9, 4.5e10 / 989e12
    )
    assert "over the 4 nodes" in lines[0] and ["train.shard_group=8" in each for each in lines[1:]] == [True] * warned


@pytest.mark.parametrize(
    ("gpu", "hip", "words"),
    [((7, 5), None, "no bfloat16"), ((9, 4), "7.1", "ROCm"), ((12, 0), None, "one by one"), ((9, 0), None, "")],
)
def test_other_hardware_is_told_what_is_slow_or_unsupported(monkeypatch, gpu, hip, words):
    monkeypatch.setattr(hardware, "capability", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx942"] if hip else ["sm_75", "sm_90", "sm_120"])
    hardware.refuse_unbuilt_gpu(CPU)
    assert [words in each for each in hardware.hardware_notices(CPU, torch.float32)] == [True] * bool(words)
    monkeypatch.setattr(hardware, "capability", lambda _: (7, 0))
    if not hip:
        with pytest.raises(PackingError, match=r"no kernels for the card, of compute capability 7\.0"):
            hardware.refuse_unbuilt_gpu(CPU)
