"""transformers' private names that the engine uses inside a layer, where the compiler traces it."""

from typing import Any

from packing.compat.lookup import PrivateName

_OUTPUT_COLLECTOR = PrivateName("transformers.utils.output_capturing:_active_collector")

# The context variable that holds a dict of lists. transformers' hooks append to those what the caller has asked for,
# such as each router's logits. It is a global since traced code cannot look a name up.
output_collector: Any = None


def load_output_collector() -> None:
    """Set `output_collector`. Call it before any code that reads it."""
    global output_collector
    output_collector = _OUTPUT_COLLECTOR.get()
