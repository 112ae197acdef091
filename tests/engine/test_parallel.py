"""What FSDP, DDP and split experts hold and send."""

import pytest
import torch
import torch.distributed as dist

from packing.engine.distributed.layout import local
from packing.model.failures import recover_from_failed_pass
from tests.engine.steps import SFT, engine_of, figures_of, train_step, without_cpp, work_of
from tests.model.tiny import tiny_config
from tests.training.ranks import on_ranks

pytestmark = pytest.mark.slow

ALL_GATHER = "c10d::_allgather_base_"
ALL_REDUCE = "c10d::allreduce_"


def operators_of_a_step(engine, work, lr=1e-3):
    """Train a step, and list the names of its operators and collectives in the order in which they start."""
    with torch.profiler.profile() as profile:
        train_step(engine, work, lr)
    return [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]


def test_a_rank_whose_experts_get_no_token_hangs_nothing():
    def send_all_to_the_first_expert(_router, _inputs, output):
        logits, scores, experts = output
        return logits, scores, torch.zeros_like(experts)

    def misroute(model):
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(send_all_to_the_first_expert)

    def figures(**settings):
        config = tiny_config("mixtral", num_local_experts=2, num_experts_per_tok=1)
        return figures_of(engine_of(config, before=misroute, **settings), [[5, 9], [3]])

    split, whole = on_ranks(2, lambda: (figures(expert_parallel=2), figures()))[0]
    assert split == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "checkpointing", "compiled", "exchanges"),
    [
        ("gpt_oss", "selective", False, 8),
        ("mixtral", True, False, 11),
        ("mixtral", "selective", True, 8),
    ],
)
def test_split_experts_read_their_sizes_once_and_repeat_no_exchange_that_is_saved(
    kind, checkpointing, compiled, exchanges
):
    """A layer has one exchange of sizes, four in forward and three in backward. Recomputed whole, it repeats three."""
    shapes = [[5, 9], [1]]

    def run():
        without_cpp()
        split = engine_of(kind, expert_parallel=2, activation_checkpointing=checkpointing, compile=compiled)
        assert not compiled or split.compiler.failure is None
        uneven = [[length + 3 * dist.get_rank() for length in lengths] for lengths in shapes]
        operators = operators_of_a_step(split, work_of([9, 7]), lr=0.0)
        return figures_of(split, uneven), figures_of(engine_of(kind), uneven), operators

    split, whole, operators = on_ranks(2, run)[0]
    assert split == pytest.approx(whole, rel=1e-5)
    layers = tiny_config(kind).num_hidden_layers
    assert operators.count("c10d::alltoall_base_") == exchanges * layers


def test_fewer_experts_than_ranks_are_sharded_without_padding():
    def shares_held():
        engine = engine_of(tiny_config("mixtral", num_local_experts=2), sharding="fsdp")
        experts = engine.model.model.layers[0].mlp.experts
        return [local(weight).untyped_storage().nbytes() / weight.nbytes for weight in experts.parameters()]

    assert on_ranks(4, shares_held) == [[1 / 4, 1 / 4]] * 4


def test_layers_that_stay_gathered_are_gathered_once_a_step_and_change_no_result():
    def measure():
        gathers = []
        figures = []
        for gathered_layers in (0, 1, 2):
            engine = engine_of("llama", sharding="fsdp", gathered_layers=gathered_layers)
            gathers.append(operators_of_a_step(engine, work_of([9], [7], [5])).count(ALL_GATHER))
            engine.forward(work_of([9]), SFT)  # an evaluation must leave no layer gathered either
            figures.append(figures_of(engine))
        return gathers, figures

    gathers, figures = on_ranks(2, measure)[0]
    # The root, and each of the two layers: forward and backward for three micro-batches, or once.
    assert gathers == [1 + 6 + 6, 1 + 6 + 1, 1 + 1 + 1]
    assert figures[0] == figures[1] == figures[2]


def test_the_next_layer_is_gathered_before_this_one_computes():
    operators = on_ranks(2, lambda: operators_of_a_step(engine_of("llama", sharding="fsdp"), work_of([9])))[0]
    before_the_first_attention = operators[: operators.index("packing::attention")]
    assert before_the_first_attention.count(ALL_GATHER) == 3  # the root and both layers


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {}), (4, {"sharding": "fsdp", "shard_group": 2, "activation_checkpointing": True})],
    ids=["ddp", "shard group"],
)
def test_replicas_all_reduce_gradients_on_the_last_micro_batch_only(ranks, settings):
    def all_reduces(micro_batches):
        engine = engine_of("llama", **settings)
        return operators_of_a_step(engine, work_of(*[[9, 7]] * micro_batches)).count(ALL_REDUCE)

    of_one, of_three = on_ranks(ranks, lambda: (all_reduces(1), all_reduces(3)))[0]
    assert of_three == of_one
    assert of_one > 1  # one is for the loss


def test_ddp_holds_the_gradients_once():
    def storages_after_each_micro_batch():
        engine = engine_of("llama")
        for _ in range(2):  # DDP remakes its buckets after the first step
            train_step(engine, work_of([9], [7]), 1e-3)
        storages = []
        engine.heartbeat = lambda: storages.append(
            {weight.grad.untyped_storage().data_ptr() for weight in engine.packed.parameters()}
        )
        train_step(engine, work_of([9], [7]), 1e-3)
        return storages

    accumulating, reduced = on_ranks(2, storages_after_each_micro_batch)[0]
    assert accumulating == reduced
    assert len(reduced) == 1


def test_a_pass_that_raises_under_fsdp_leaves_nothing_in_the_next_step():
    def fail(*_):
        raise ArithmeticError

    def figures():
        engine = engine_of("llama", sharding="fsdp")
        expected = figures_of(engine, [[5, 9]])
        mlp = engine.model.model.layers[0].mlp
        found = {}
        for plant_fault in (mlp.register_forward_pre_hook, mlp.register_full_backward_hook):
            with plant_fault(fail), pytest.raises(ArithmeticError):
                engine.forward_backward(work_of([30, 2], [7]), SFT)
            recover_from_failed_pass(engine.packed)
            found[plant_fault.__name__] = figures_of(engine, [[5, 9]])
        return found, expected

    found, expected = on_ranks(2, figures)[0]
    assert found == {"register_forward_pre_hook": expected, "register_full_backward_hook": expected}
