"""The optimizers, and the gradient's norm and clipping. torch's own clipping refuses weights on different meshes."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from packing.engine.parallel import ParallelLayout, local
from packing.engine.settings import StepSettings
from packing.model.weights.adapter import stacked_experts
from packing.model.weights.matmuls import experts_of
from packing.model.weights.quantized import bitsandbytes

_LEAST_8BIT, _BLOCK = 4096, 256  # as bitsandbytes has them


def make_optimizer(model: Any, config: StepSettings) -> "Optimizer":
    norms = {id(p) for module in model.modules() if "Norm" in type(module).__name__ for p in module.parameters(False)}
    inner = getattr(model, "model", model) if not hasattr(model, "get_output_embeddings") else model
    ends = [
        inner.get_output_embeddings(),
        inner.get_input_embeddings(),
        *(e for e in model.modules() if isinstance(e, nn.Embedding)),
    ]
    of_ends, stacked = {id(p) for each in ends for p in each.parameters()}, set(stacked_experts(model))
    groups: dict[tuple[str, bool], list[nn.Parameter]] = {
        (e, d): [] for e in ("adamw", config.optimizer) for d in (True, False)
    }
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exempt = parameter.ndim < 2 or name.endswith("bias") or id(parameter) in norms
            matrix = not exempt and id(parameter) not in of_ends and (parameter.ndim == 2 or name in stacked)
            suits = matrix if config.optimizer == "muon" else parameter.numel() >= _LEAST_8BIT
            groups[config.optimizer if suits else "adamw", not exempt].append(parameter)
    filled = [
        {"params": each, "rule": rule, "weight_decay": config.weight_decay * decays}
        for (rule, decays), each in groups.items()
        if each
    ]
    return Optimizer(filled, {"lr": config.lr, "betas": config.betas, "eps": config.eps})


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW, and beside it a rule that needs each weight whole: Muon orthogonalizes it, and 8-bit AdamW's blocks
    run across its rows. Under FSDP such a weight has an owner, who keeps its state and is sent the others' shards.
    So neither the update nor a checkpoint depends on the number of ranks.
    """

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        plain = [each for each in self.param_groups if each["rule"] == "adamw"]
        self.adamw = torch.optim.AdamW(plain, **defaults, fused=True) if plain else None  # it shares the groups
        self.state = self.adamw.state if self.adamw else self.state
        self.group_of = {parameter: group for group in self.param_groups for parameter in group["params"]}
        self.whole = sorted(
            (e for e, group in self.group_of.items() if group["rule"] != "adamw"), key=lambda e: -e.numel()
        )
        self.gathers = bool(self.whole) and isinstance(self.whole[0], DTensor)
        mesh: Any = getattr(self.whole[0], "device_mesh", None) if self.whole else None
        self.shards: Any = mesh["shard"].get_group() if mesh else None
        self.owners = {each: number % (mesh["shard"].size() if mesh else 1) for number, each in enumerate(self.whole)}
        if any(each["rule"] == "adamw_8bit" for each in self.param_groups):
            self.kernels = bitsandbytes("train.optimizer=adamw_8bit").functional
            with torch.utils._python_dispatch._disable_current_modes():
                self.codes = [self.kernels.create_dynamic_map(signed=each) for each in (True, False)]

    def new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Empty where another rank keeps it."""
        rule, device = self.group_of[parameter]["rule"], parameter.device
        if rule == "adamw":
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            return {"step": torch.zeros((), device=device), **moments}
        if self.gathers and self.owners[parameter] != self.shards.rank():
            return {}
        shape = parameter.shape if self.gathers else local(parameter).shape
        if rule == "muon":
            return {"momentum_buffer": torch.zeros(shape, device=device)}
        moments = {key: torch.zeros(shape, dtype=torch.uint8, device=device) for key in ("state1", "state2")}
        scales = {key: torch.zeros(-(-shape.numel() // _BLOCK), device=device) for key in ("absmax1", "absmax2")}
        return {"step": torch.tensor(0.0), **moments, **scales}  # on the host, where the kernel wants it

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if self.adamw:
            self.adamw.step()
        if not self.gathers:
            for parameter in self.whole:
                if parameter.grad is not None:
                    self._update(parameter, local(parameter).detach(), local(parameter.grad))
            return
        for first in range(0, len(self.whole), self.shards.size()):
            self._update_at_owners(self.whole[first : first + self.shards.size()])

    def _update_at_owners(self, parameters: list[Any]) -> None:
        """Rank i owns the i-th. One all-to-all brings it the weight and its gradient, and one returns the weight."""
        ranks, rank, like = self.shards.size(), self.shards.rank(), local(parameters[0])
        shards = [[] if each.grad is None else [local(each), local(each.grad)] for each in parameters]
        sizes = [each[0].numel() if each else 0 for each in shards] + [0] * (ranks - len(shards))
        own, shapes = parameters[rank] if rank < len(shards) and shards[rank] else None, [torch.Size([0])] * ranks
        if own is not None:
            dim = own.placements[-1].dim
            chunks = [each.shape for each in torch.empty(own.shape, device="meta").chunk(ranks, dim)]
            shapes[: len(chunks)] = chunks
        theirs = [each.numel() for each in shapes]

        def exchange(tensors: list[Tensor], sent: list[int], wanted: list[int]) -> tuple[Tensor, ...]:
            received, joined = (
                like.new_empty(sum(wanted)),
                torch.cat([like.new_empty(0), *(e.flatten() for e in tensors)]),
            )
            dist.all_to_all_single(received, joined, wanted, sent, self.shards)
            return received.split(wanted)

        parts = exchange([each for pair in shards for each in pair], [2 * e for e in sizes], [2 * e for e in theirs])
        updated: list[Tensor] = []
        if own is not None:
            pairs = [part.view(2, *shape) for part, shape in zip(parts, chunks, strict=False)]
            weight, gradient = torch.cat(pairs, dim + 1)
            del parts, pairs
            self._update(own, weight, gradient)
            updated = list(weight.chunk(ranks, dim))
        for pair, part in zip(shards, exchange(updated, theirs, sizes), strict=False):
            if pair:
                pair[0].copy_(part.view_as(pair[0]))

    def _update(self, parameter: Tensor, weight: Tensor, gradient: Tensor) -> None:
        group = self.group_of[parameter]
        state = self.state[parameter] = self.state[parameter] or self.new_state(parameter)
        if group["rule"] == "muon":  # each of a stack of experts is a matrix of its own
            matrices = [
                each.view(-1, *weight.shape[-2:]).unbind() for each in (weight, gradient, state["momentum_buffer"])
            ]
            muon = torch.optim.Muon(matrices[0], group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw")
            for matrix, own, momentum in zip(*matrices, strict=True):
                matrix.grad, muon.state[matrix] = own, {"momentum_buffer": momentum}
            muon.step()
            return
        state["step"] = torch.tensor((step := int(state["step"]) + 1) * 1.0)
        self.codes = [each.to(weight.device) for each in self.codes]
        moments, scales = (state["state1"], state["state2"]), (state["absmax1"], state["absmax2"])
        rates = (*group["betas"], 0.0, 0.0, group["eps"], step, group["lr"])
        self.kernels.optimizer_update_8bit_blockwise(
            "adam", gradient, weight, *moments, *rates, *self.codes, *scales, group["weight_decay"]
        )


class Gradients:
    def __init__(self, model: nn.Module, layout: ParallelLayout) -> None:
        """Call it while FSDP's weights are sharded."""
        split = {id(weight) for each in experts_of(model) for weight in each.parameters()} if layout.experts else set()
        trained = [each for each in model.parameters() if each.requires_grad]
        # An expert's gradient is summed over the ranks that sent it tokens, where FSDP would have averaged it.
        self.groups = [
            (1.0, [each for each in trained if id(each) not in split]),
            (1 / layout.experts["expert"].size() if layout.experts else 1.0, [e for e in trained if id(e) in split]),
        ]
        self.replicas = layout.replicas

    def _local(self) -> list[tuple[float, list[Tensor]]]:
        scaled = [
            (scale, [local(each.grad) for each in group if each.grad is not None]) for scale, group in self.groups
        ]
        return [(scale, gradients) for scale, gradients in scaled if gradients]

    def squared_norm(self) -> Tensor:
        """This rank's term: summed over all ranks, it is the square of the whole gradient's norm."""
        norms = [scale * torch.stack(torch._foreach_norm(each)).norm().double() for scale, each in self._local()]
        return torch.stack(norms).square().sum() / self.replicas

    def clip(self, norm: float, most: float | None) -> None:
        """The norm is on the host by now, so a gradient within the limit is not touched."""
        factor = 1.0 if most is None else min(1.0, float(np.float32(most) / (np.float32(norm) + np.float32(1e-6))))
        for scale, gradients in self._local():
            if factor * scale != 1:
                torch._foreach_mul_(gradients, factor * scale)
