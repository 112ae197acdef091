"""The optimizers: fused AdamW, Muon and 8-bit AdamW."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from packing.compat import torch as torch_compat
from packing.engine.distributed.layout import local
from packing.engine.settings import EngineSettings
from packing.model.weights.adapter_targets import stacked_experts
from packing.model.weights.quantized import import_bitsandbytes
from packing.model.weights.reward_model import score_layer_of

# Both as bitsandbytes has them.
_SMALLEST_8BIT_WEIGHT = 4096
_8BIT_BLOCK = 256


def make_optimizer(model: Any, settings: EngineSettings) -> "Optimizer":
    """Sort the weights that train by their update rule, and by whether they decay. `model` may be a `PackedModel`.

    Norms and biases do not decay. Muon takes only the hidden layers' matrices, and 8-bit AdamW only large weights.
    All others take AdamW.
    """
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    norm_weights = {id(weight) for norm in norms for weight in norm.parameters(recurse=False)}
    embedding_weights = {id(weight) for module in _embeddings_of(model) for weight in module.parameters()}
    expert_stacks = set(stacked_experts(model))

    groups: dict[tuple[str, bool], list[nn.Parameter]] = {
        (rule, decays): [] for rule in ("adamw", settings.optimizer) for decays in (True, False)
    }
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        decays = weight.ndim >= 2 and not name.endswith("bias") and id(weight) not in norm_weights
        if settings.optimizer == "muon":
            is_matrix = weight.ndim == 2 or name in expert_stacks
            takes_own_rule = decays and is_matrix and id(weight) not in embedding_weights
        else:
            takes_own_rule = weight.numel() >= _SMALLEST_8BIT_WEIGHT
        groups[settings.optimizer if takes_own_rule else "adamw", decays].append(weight)

    param_groups = [
        {"params": weights, "rule": rule, "weight_decay": settings.weight_decay if decays else 0.0}
        for (rule, decays), weights in groups.items()
        if weights
    ]
    return Optimizer(param_groups, {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps})


def _embeddings_of(model: Any) -> list[nn.Module]:
    """List the input and output embeddings, and any further tables."""
    inner = model if hasattr(model, "get_output_embeddings") else model.model
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return [score_layer_of(inner) or inner.get_output_embeddings(), inner.get_input_embeddings(), *tables]


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW, and beside it a rule that needs each weight whole.

    Muon orthogonalizes a whole weight, and 8-bit AdamW's blocks run across its rows. Under FSDP such a weight has an
    owner: one rank that keeps its state and is sent the others' shards. So neither the update nor a checkpoint depends
    on the number of ranks.
    """

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self._group_of = {weight: group for group in self.param_groups for weight in group["params"]}
        whole_weights = [weight for weight, group in self._group_of.items() if group["rule"] != "adamw"]
        # Largest first, so that the weights which the ranks update at the same time are of like size.
        self._whole_weights = sorted(whole_weights, key=lambda weight: -weight.numel())
        self.gathers = bool(whole_weights) and isinstance(self._whole_weights[0], DTensor)
        self._shard_group: Any = None
        self._owner_of: dict[Tensor, int] = {}
        if self.gathers:
            self._shard_group = self._whole_weights[0].device_mesh["shard"].get_group()
            ranks = self._shard_group.size()
            self._owner_of = {weight: number % ranks for number, weight in enumerate(self._whole_weights)}

        if any(group["rule"] == "adamw_8bit" for group in self.param_groups):
            self._kernels = import_bitsandbytes("train.optimizer=adamw_8bit").functional
            with torch_compat.with_real_tensors():
                self._code_books = [self._kernels.create_dynamic_map(signed=signed) for signed in (True, False)]

    def new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return a weight's state before the first step. It is empty if another rank owns the weight."""
        rule = self._group_of[parameter]["rule"]
        device = parameter.device
        if rule == "adamw":
            return {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        if self.gathers and self._owner_of[parameter] != self._shard_group.rank():
            return {}
        shape = parameter.shape if self.gathers else local(parameter).shape
        if rule == "muon":
            return {"momentum_buffer": torch.zeros(shape, device=device)}
        blocks = math.ceil(shape.numel() / _8BIT_BLOCK)
        return {
            "step": torch.tensor(0.0),  # on the host, where the kernel wants it
            "state1": torch.zeros(shape, dtype=torch.uint8, device=device),
            "state2": torch.zeros(shape, dtype=torch.uint8, device=device),
            "absmax1": torch.zeros(blocks, device=device),
            "absmax2": torch.zeros(blocks, device=device),
        }

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["rule"] == "adamw":
                self._update_adamw(group)
        if self.gathers:
            ranks = self._shard_group.size()
            for first in range(0, len(self._whole_weights), ranks):
                self._update_at_owners(self._whole_weights[first : first + ranks])
            return
        for parameter in self._whole_weights:
            if parameter.grad is not None:
                self._update(parameter, local(parameter).detach(), local(parameter.grad))

    def _update_adamw(self, group: dict[str, Any]) -> None:
        """Run torch's fused AdamW on this rank's shards.

        The GPU is idle until this is launched, and on DTensors torch would first work out each one's sharding.
        """
        weights = []
        gradients = []
        states = []
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(self.new_state(parameter))
            weights.append(local(parameter))
            gradients.append(local(gradient))
            states.append(state)
        adamw(
            weights,
            gradients,
            exp_avgs=[local(state["exp_avg"]) for state in states],
            exp_avg_sqs=[local(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _update_at_owners(self, parameters: list[Any]) -> None:
        """Update one weight on each rank: rank i owns `parameters[i]`.

        One all-to-all brings each owner the shards of its weight and gradient, and another returns the new shards.
        """
        ranks = self._shard_group.size()
        rank = self._shard_group.rank()
        like = local(parameters[0])
        trained = {owner: parameter for owner, parameter in enumerate(parameters) if parameter.grad is not None}
        my_shard_sizes = [local(trained[owner]).numel() if owner in trained else 0 for owner in range(ranks)]

        # The shards that the ranks hold of this rank's weight. The last ranks may hold none.
        owned = trained.get(rank)
        their_shapes = []
        if owned is not None:
            dim = owned.placements[-1].dim
            their_shapes = [shard.shape for shard in torch.empty(owned.shape, device="meta").chunk(ranks, dim)]
        their_shard_sizes = [shape.numel() for shape in their_shapes] + [0] * (ranks - len(their_shapes))

        def exchange(tensors: list[Tensor], sent_sizes: list[int], received_sizes: list[int]) -> tuple[Tensor, ...]:
            received = like.new_empty(sum(received_sizes))
            sent = torch.cat([like.new_empty(0), *(tensor.flatten() for tensor in tensors)])
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._shard_group)
            return received.split(received_sizes)

        outgoing = [shard for parameter in trained.values() for shard in (local(parameter), local(parameter.grad))]
        incoming = exchange(outgoing, [2 * size for size in my_shard_sizes], [2 * size for size in their_shard_sizes])
        new_shards: list[Tensor] = []
        if owned is not None:
            pairs = [pair.view(2, *shape) for pair, shape in zip(incoming, their_shapes, strict=False)]
            weight, gradient = torch.cat(pairs, dim + 1)
            del incoming, pairs
            self._update(owned, weight, gradient)
            new_shards = list(weight.chunk(ranks, dim))
        returned = exchange(new_shards, their_shard_sizes, my_shard_sizes)
        for owner, parameter in trained.items():
            local(parameter).copy_(returned[owner].view_as(local(parameter)))

    def _update(self, parameter: Tensor, weight: Tensor, gradient: Tensor) -> None:
        """Update `weight`, which is all of `parameter`, in place."""
        if not self.state[parameter]:
            self.state[parameter] = self.new_state(parameter)
        group = self._group_of[parameter]
        update = self._update_muon if group["rule"] == "muon" else self._update_8bit
        update(weight, gradient, self.state[parameter], group)

    @staticmethod
    def _update_muon(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        def as_matrices(tensor: Tensor) -> tuple[Tensor, ...]:
            return tensor.view(-1, *weight.shape[-2:]).unbind()  # each of a stack of experts is a matrix of its own

        matrices = as_matrices(weight)
        muon = torch.optim.Muon(matrices, group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw")
        momenta = as_matrices(state["momentum_buffer"])
        for matrix, matrix_gradient, momentum in zip(matrices, as_matrices(gradient), momenta, strict=True):
            matrix.grad = matrix_gradient
            muon.state[matrix] = {"momentum_buffer": momentum}
        muon.step()

    def _update_8bit(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        step = int(state["step"]) + 1
        state["step"] = torch.tensor(float(step))
        self._code_books = [code_book.to(weight.device) for code_book in self._code_books]
        self._kernels.optimizer_update_8bit_blockwise(
            "adam",
            g=gradient,
            p=weight,
            state1=state["state1"],
            state2=state["state2"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            beta3=0.0,
            alpha=0.0,
            eps=group["eps"],
            step=step,
            lr=group["lr"],
            qmap1=self._code_books[0],
            qmap2=self._code_books[1],
            absmax1=state["absmax1"],
            absmax2=state["absmax2"],
            weight_decay=group["weight_decay"],
        )
