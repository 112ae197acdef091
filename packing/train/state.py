"""The tensors of a checkpoint, by names that do not depend on how the model is sharded or wrapped."""

from typing import Any

import torch
from torch import Tensor, nn

from packing.errors import PackingError
from packing.train.tensor_store import TensorStore

MODEL, OPTIMIZER = "model/", "optimizer/"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def model_tensors(model: nn.Module, adapter_only: bool) -> dict[str, Tensor]:
    """A tied weight appears once, under its first name."""
    tensors: dict[str, Tensor] = {
        name: each for name, each in model.named_parameters() if each.requires_grad or not adapter_only
    }
    stored = () if adapter_only else model.state_dict().keys()
    tensors |= {name: each for name, each in model.named_buffers() if name in stored}
    return {MODEL + name: each.detach() for name, each in tensors.items()}


def training_tensors(model: nn.Module, optimizer: torch.optim.Optimizer, adapter_only: bool) -> dict[str, Tensor]:
    moments = {
        f"{OPTIMIZER}{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    return model_tensors(model, adapter_only) | moments


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, store: TensorStore, adapter_only: bool) -> None:
    """The optimizer's settings come from the config, not from the checkpoint."""
    stored: dict[str, Any] = store.shapes()
    own = model_tensors(model, adapter_only)
    for name in own.keys() | {name for name in stored if name.startswith(MODEL)}:
        if name not in own or name not in stored or stored[name].size != own[name].shape:
            raise PackingError(
                f"The checkpoint {store.folder} is of another model: {name.removeprefix(MODEL)} does not fit."
            )
    for name, parameter in model.named_parameters():
        if f"{OPTIMIZER}{name}/step" in stored:
            step = torch.zeros((), dtype=torch.float32, device=parameter.device)
            optimizer.state[parameter] = {"step": step, **{key: torch.zeros_like(parameter) for key in _MOMENTS}}
    store.load(training_tensors(model, optimizer, adapter_only))
