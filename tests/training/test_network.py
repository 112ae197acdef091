"""What the workers of several nodes do and say before step 1."""

import pytest
import torch.distributed as dist

from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings
from packing.training.worker.network import describe_network, first_on_each_node
from tests.training.ranks import on_ranks


@pytest.mark.slow
def test_each_node_downloads_once(tmp_path):
    def finds_it_downloaded():
        nodes = ["a", "a", "b"]
        download = tmp_path / nodes[dist.get_rank()]
        with first_on_each_node(nodes):
            was_there = download.exists()
            download.touch()
        return was_there

    assert on_ranks(3, finds_it_downloaded) == [False, True, False]


@pytest.mark.parametrize(
    ("gb_per_s", "shard_group", "warnings"), [(300, None, 0), (9, None, 1), (25, 8, 0), (25, None, 1)]
)
def test_a_network_that_would_dominate_the_step_is_warned_of(gb_per_s, shard_group, warnings):
    model = Blueprint(shape("Llama-3-8B")).skeleton()
    settings = EngineSettings(seq_len=8192, packs_per_step=128, sharding="fsdp", shard_group=shard_group).untuned()
    nodes = ["a", "b", "c", "d"] * 8
    token_s = 4.5e10 / 989e12  # the model's FLOPs for a token, at an H100's peak
    summary, *rest = describe_network(model, settings, nodes, gb_per_s * 1e9, token_s)
    assert "over the 4 nodes" in summary
    assert len(rest) == warnings
    assert all("train.shard_group=8" in line for line in rest)
