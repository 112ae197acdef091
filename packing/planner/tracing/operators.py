"""The kernels that each of torch's operators launches on a GPU, with their FLOPs and bytes."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from packing.compat.torch import leaves_of, operator_name
from packing.compat.torch_tracing import process_group_named
from packing.engine.distributed.expert_exchange import READ_SIZES
from packing.engine.layers.selective import is_numbered, matmul_shape
from packing.model.attention.custom_op import RUN_TWICE
from packing.model.attention.tree_layout import lay_out_tree
from packing.planner.gpus import Gpu
from packing.planner.timeline import Kernel
from packing.planner.tracing.tree_costs import HeadShape, tree_overhead, tree_workspace

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_wrap_tensor", "_record_function")
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_")  # these do not read their first argument
_LOOKUPS = ("embedding", "index_select", "gather", "index", "nll_loss_forward")  # these read only a part of it
_LAUNCHES = {  # of the operators that make more than one, as the stand-in GPU counts them
    "split_with_sizes_copy": 2,
    "chunk_cat": 2,
    "index_add": 2,
    "select_backward": 2,
    "slice_backward": 2,
    "_foreach_norm": 4,
    "embedding_dense_backward": 21,
}
_COLLECTIVES = {  # from a part of the operator's name to the kernel's kind
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
}
# Of attention's backward pass, as a multiple of the query's size. flash-attn 2 sums the query's gradient in float32,
# and makes a key's and a value's for each query head, which is 4. The rest is set from benchmarks/longest.py.
_ATTENTION_WORKSPACE = 7


class OperatorCosts:
    def __init__(self, gpu: Gpu, backend: str) -> None:
        self.gpu = gpu
        self.backend = backend
        # Attention's work depends on these, and fake tensors cannot hold them. Set them for each micro-batch.
        self.segment_lengths = np.zeros(0)
        self.shared_prefixes = np.zeros(0)  # how many tokens each segment shares with one before it
        self.sharing = False
        # With sliced MLPs the peak is in attention's backward pass, and no trial follows that would find its workspace.
        self.counts_attention_workspace = False

    def kernels_of(self, operator: Any, args: Any, kwargs: Any, output: Any) -> list[Kernel]:
        """Return what one call of an operator launches."""
        name = operator_name(operator)
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(output)
        if name.startswith(_NO_KERNEL) or not inputs + outputs:
            return []
        if name == "_local_scalar_dense":  # `tensor.item()`
            return [Kernel("wait")]
        if name == "wait_tensor":
            return [Kernel("join", launches=0)]
        if name == READ_SIZES:
            exchange = _collective("all_to_all", args, inputs[:1])
            kernels = [Kernel("other_kernels", launches=3), *exchange, Kernel("wait")]
            return [replace(kernel, reads_sizes=True) for kernel in kernels]
        if "c10d" in operator.namespace:
            kernels = _collective(name, args, inputs + outputs)
            if name == "all_to_all_single":  # it runs beside other kernels, until its `wait_tensor`
                return [replace(kernel, awaits_join=True, output_bytes=_bytes_of(outputs[0])) for kernel in kernels]
            return kernels
        moved = _bytes_moved(name, args, inputs, outputs)
        if operator.namespace == "packing":
            return [self._attention(name, args, moved, outputs), *self._shared_keys(name, args)]
        if name in _MATMULS or "grouped_mm" in name:
            return self._matmul(operator, args, moved, outputs[0])
        return [Kernel("other_kernels", bytes=moved, launches=_LAUNCHES.get(name, 1))]

    def _matmul(self, operator: Any, args: Any, moved: int, output: Tensor) -> list[Kernel]:
        name = operator_name(operator)
        shape = matmul_shape(operator, args)
        left, right = args[1:3] if name in ("addmm", "baddbmm") else args[:2]
        kernel = Kernel(
            "products",
            bytes=moved,
            flops=2 * left.numel() * right.shape[-1],
            itemsize=left.itemsize,
            output_bytes=_bytes_of(output),
            order=0 if shape and is_numbered(*shape) else None,
        )
        if "grouped_mm" in name and self.gpu.capability[0] < 8:  # too old for Triton: a loop over the experts
            offsets = args[2] if len(args) > 2 else None
            experts = len(right if offsets is None else offsets)
            return [Kernel("wait"), replace(kernel, launches=experts)]
        return [kernel]

    def _attention(self, name: str, args: Any, moved: int, outputs: list[Tensor]) -> Kernel:
        """Count two matmuls for each pair of a query and a key that it sees, and five in backward."""
        if name.endswith("backward"):
            query = args[3]
            matmuls = 7 if self.backend in RUN_TWICE else 5
            has_grouped_keys = args[4].shape[1] != query.shape[1]
            launches = 5 if has_grouped_keys else 3  # the gradients of the keys and values are summed over a group
        else:
            query = args[0]
            matmuls = 2
            launches = 1
        if self.backend == "sdpa":
            launches *= len(self.segment_lengths)
        window = args[-3]
        pairs = _causal_pairs(self.segment_lengths, window) - _causal_pairs(self.shared_prefixes, window)
        heads, head_size = query.shape[1:3]
        workspace = 0.0
        if self.counts_attention_workspace and name.endswith("backward"):
            workspace = _ATTENTION_WORKSPACE * _bytes_of(query)
        return Kernel(
            "attention",
            bytes=moved,
            flops=2 * matmuls * pairs * heads * head_size,
            itemsize=query.itemsize,
            output_bytes=sum(map(_bytes_of, outputs)),
            launches=launches,
            workspace=workspace,
        )

    def _shared_keys(self, name: str, args: Any) -> list[Kernel]:
        """Count this tree's gathering and merging. The memory is the worst tree's, as a plan must hold for all."""
        if not self.sharing:
            return []
        backward = name.endswith("backward")
        query, key = args[3:5] if backward else args[:2]
        tokens, heads, size = query.shape
        shape = HeadShape(heads, kv_heads=key.shape[1], size=size, itemsize=query.itemsize)
        overhead = Kernel("shared_keys", launches=0)
        if self.shared_prefixes.any():
            layout = lay_out_tree(
                lengths=self.segment_lengths - self.shared_prefixes,
                key_lengths=self.segment_lengths,
                tokens=tokens,
                window=args[-3],
                query_cost=None if self.backend in RUN_TWICE else heads / shape.kv_heads,
            )
            overhead = tree_overhead(layout, shape, backward)
        return [replace(overhead, workspace=tree_workspace(tokens, shape, backward))]


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(nested) if isinstance(leaf, Tensor)]


def _causal_pairs(lengths: np.ndarray, window: int | None) -> float:
    """Count the pairs of a query and a key that it sees, in segments of these lengths."""
    most_keys = np.minimum(lengths.astype(float), window or np.inf)
    return float((most_keys * (most_keys + 1) / 2 + (lengths - most_keys) * most_keys).sum())


def _bytes_moved(name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Count the bytes that an operator reads and writes."""
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        touched = tensors_in(args[1:]) + (outputs or tensors_in(args[0]))
    elif name in _LOOKUPS:
        touched = inputs[1:] + 2 * outputs
    elif name == "scatter_":
        touched = 2 * inputs[1:]
    elif name == "_fused_adamw_":  # it writes the weights and both moments
        touched = inputs + tensors_in([args[0], args[2], args[3]])
    elif name.startswith("_foreach") and name.endswith("_"):
        touched = inputs + tensors_in(args[0])
    elif name.endswith("_"):
        touched = inputs + outputs
    else:  # a tensor given as `out` is among the inputs already
        touched = inputs + [output for output in outputs if not any(output is tensor for tensor in inputs)]
    return sum(map(_bytes_of, touched))


def _bytes_of(tensor: Tensor) -> int:
    """Return a tensor's size. An expanded dimension counts once, as it is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return int(np.prod(sizes)) * tensor.itemsize


def _collective(name: str, args: Any, tensors: list[Tensor]) -> list[Kernel]:
    kind = next(kind for part, kind in _COLLECTIVES.items() if part in name)
    group = next(arg for arg in args if isinstance(arg, str | torch.ScriptObject | dist.ProcessGroup))
    if isinstance(group, str):
        group = process_group_named(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    ranks = tuple(dist.get_process_group_ranks(group))
    if len(ranks) == 1:
        return []
    return [Kernel(kind, bytes=max(map(_bytes_of, tensors)), ranks=ranks)]
