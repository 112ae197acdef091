"""The models, the data and the product's settings that are measured."""

from dataclasses import dataclass, field

from benchmarks.shapes import TOY, shape
from packing.model.weights.adapter_settings import Adapter

_TOY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}


@dataclass(frozen=True)
class Case:
    model: str  # a name in shapes.py
    data: str  # "text", "chats", "answers" or "document"
    seq_len: int
    packs_per_step: int
    ours: dict  # the engine's settings, for each of the product's contenders
    has_peers: bool = False
    model_changes: dict = field(default_factory=dict)
    adapter: Adapter | None = None
    quantized: bool = False


_EAGER = {"compile": False, "activation_checkpointing": False, "forward_tokens": None}
_SELECTIVE = {"activation_checkpointing": "selective", "forward_tokens": 32768}
_AUTO_AND_EAGER = {"auto": {}, "eager": _EAGER}
# The most informative come first, since the time may run out.
CASES = {
    "lora": Case(
        "Llama-3-8B",
        "text",
        seq_len=4096,
        packs_per_step=4,
        ours={"auto": {}, "eager": _EAGER | {"activation_checkpointing": True}},
        adapter=Adapter(),
    ),
    "mixture": Case(
        "Qwen3-30B-A3B",
        "text",
        seq_len=4096,
        packs_per_step=4,
        ours=_AUTO_AND_EAGER,
        model_changes={"num_hidden_layers": 3},
    ),
    "shared": Case(
        "Llama-3.2-1B",
        "answers",
        seq_len=8192,
        packs_per_step=8,
        ours={"auto": {"share_prefixes": True}, "unshared": {}},
    ),
    "chats": Case("Llama-3.2-1B", "chats", seq_len=8192, packs_per_step=4, ours=_AUTO_AND_EAGER, has_peers=True),
    "text": Case(
        "Llama-3.2-1B",
        "text",
        seq_len=8192,
        packs_per_step=4,
        ours=_AUTO_AND_EAGER | {"selective": _SELECTIVE, "float8": {"float8": True}},
        has_peers=True,
    ),
    "small": Case("SmolLM2-135M", "text", seq_len=2048, packs_per_step=8, ours=_AUTO_AND_EAGER),
    "dense": Case(
        "Llama-3-8B",
        "text",
        seq_len=8192,
        packs_per_step=4,
        ours={"auto": {}, "fsdp": {"sharding": "fsdp"}, "float8": {"float8": True}},
        model_changes={"num_hidden_layers": 8},
    ),
    "qlora": Case(
        "Qwen3-8B", "text", seq_len=4096, packs_per_step=4, ours={"auto": {}}, adapter=Adapter(), quantized=True
    ),
    "long": Case(
        "Llama-3.2-1B",
        "document",
        seq_len=65536,
        packs_per_step=1,
        ours={"recomputed": {"activation_checkpointing": True}, "offloaded": {"offload": True}},
        adapter=Adapter(),
    ),
}


def model_config(case, toy):
    changes = dict(case.model_changes)
    if toy:
        changes |= TOY
        if case.model == "Qwen3-30B-A3B":
            changes |= _TOY_EXPERTS
    return shape(case.model, **changes)
