"""torch's private names for an all-to-all that can be compiled, and that runs beside other kernels until it is needed.

Traced code cannot look a name up, so call `require_names` before these are used.
"""

import torch
from torch import Tensor

from packing.compat.lookup import PrivateName, require_all

# Importing this module gives the two operators their gradients.
_FUNCTIONAL_COLLECTIVES = PrivateName("torch.distributed._functional_collectives:all_to_all_single")
_ALL_TO_ALL = PrivateName("torch:ops._c10d_functional.all_to_all_single")
_WAIT = PrivateName("torch:ops._c10d_functional.wait_tensor")
_CHECK = PrivateName("torch:_check")

# inductor's settings that start each collective as early as it can, and wait for it as late as it can.
OVERLAP_COLLECTIVES = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}


def require_names() -> None:
    require_all(globals().values())


def start_all_to_all(rows: Tensor, received_sizes: list[int], sent_sizes: list[int], group_name: str) -> Tensor:
    """Start to exchange rows. The result may not be read before `wait_for`."""
    return torch.ops._c10d_functional.all_to_all_single(rows, received_sizes, sent_sizes, group_name)


def wait_for(result: Tensor) -> Tensor:
    """Make the current stream wait for a collective. The host does not."""
    return torch.ops._c10d_functional.wait_tensor(result)


def assume(condition: bool) -> None:
    """Tell the compiler something about a size that it cannot know. It is checked as the code runs."""
    torch._check(condition)
