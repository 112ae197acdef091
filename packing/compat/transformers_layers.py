"""transformers' private names that the engine uses inside a layer, where the compiler traces it."""

from typing import Any

from packing.compat.lookup import PrivateName

_OUTPUT_COLLECTOR = PrivateName("transformers.utils.output_capturing:_active_collector")
EXPERT_EXCHANGE = PrivateName("transformers.distributed.expert_parallel:AllToAllEP")
EXPERT_SHARDER = PrivateName("transformers.distributed.expert_parallel:MoEParamShard")
_SEND_TOKENS = PrivateName("transformers.distributed.expert_parallel:AllToAllEP._dispatch_tokens")
_RETURN_TOKENS = PrivateName("transformers.distributed.expert_parallel:AllToAllEP._combine_tokens")

# The context variable that holds a dict of lists. transformers' hooks append to those what the caller has asked for,
# such as each router's logits. It is a global since traced code cannot look a name up.
output_collector: Any = None


def load_output_collector() -> None:
    """Set `output_collector`. Call it before any code that reads it."""
    global output_collector
    output_collector = _OUTPUT_COLLECTOR.get()


def send_to_experts(exchange: Any, hidden: Any, top_k_index: Any, top_k_weights: Any) -> tuple[list[Any], Any]:
    """Run the first all-to-all. Return the three inputs of this rank's experts, and a state for the way back."""
    *received, state = exchange._dispatch_tokens(hidden, top_k_index, top_k_weights)
    return received, state


def return_from_experts(exchange: Any, outputs: Any, state: Any) -> Any:
    """Run the second all-to-all, and sum each token's outputs."""
    return exchange._combine_tokens(outputs, state)
