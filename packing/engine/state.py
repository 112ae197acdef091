"""An engine's weights and optimizer state, under names that do not depend on how the model is sharded or wrapped."""

from typing import Any, Protocol

from torch import Tensor, nn

from packing.core.errors import PackingError
from packing.engine.optimizer import Optimizer
from packing.engine.reference import REFERENCE, Reference
from packing.model.weights.towers import parked_tensors

# The prefixes of tensors' names.
MODEL = "model/"
OPTIMIZER = "optimizer/"


class StoredTensors(Protocol):
    """Tensors to load from, such as a checkpoint's. Its `str` names it in messages."""

    def shapes(self) -> dict[str, Any]:
        """Return something with a `size` for each tensor, by name."""

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Fill the tensors in place. Every rank calls it."""


def model_tensors(model: nn.Module, adapter_only: bool) -> dict[str, Tensor]:
    """Return the model's tensors by their names in a checkpoint. A tied weight appears once, under its first name."""
    tensors: dict[str, Tensor]
    if adapter_only:
        tensors = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    else:
        tensors = dict(model.named_parameters())
        persistent_names = model.state_dict().keys()
        tensors |= {name: buffer for name, buffer in model.named_buffers() if name in persistent_names}
        tensors |= parked_tensors(model)
    return {MODEL + name: tensor.detach() for name, tensor in tensors.items()}


def training_tensors(model: nn.Module, optimizer: Optimizer, adapter_only: bool) -> dict[str, Tensor]:
    """Return this rank's weights and optimizer state, by their names in a checkpoint."""
    # Under FSDP only the first rank has the towers. On the others they are meta tensors.
    tensors = {name: tensor for name, tensor in model_tensors(model, adapter_only).items() if not tensor.is_meta}
    for name, weight in model.named_parameters():
        for key, value in optimizer.state.get(weight, {}).items():
            tensors[_optimizer_name(name, key)] = value
    return tensors


def restore(model: nn.Module, optimizer: Optimizer, store: StoredTensors, adapter_only: bool) -> None:
    """Load the weights and the optimizer's state.

    The optimizer's settings come from the config. A weight whose update rule has changed starts with no state.
    """
    stored = store.shapes()
    stored_shapes = {name: metadata.size for name, metadata in stored.items() if name.startswith(MODEL)}
    expected_shapes = {name: tensor.shape for name, tensor in model_tensors(model, adapter_only).items()}
    for name in sorted(stored_shapes.keys() | expected_shapes.keys()):
        if stored_shapes.get(name) != expected_shapes.get(name):
            raise PackingError(f"The checkpoint {store} is of another model: {name.removeprefix(MODEL)} does not fit.")

    # Tensors are loaded in place, so the optimizer's state has to exist first.
    optimizer.state.clear()
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        state = optimizer.new_state(weight)
        if state and all(_optimizer_name(name, key) in stored for key in state):
            optimizer.state[weight] = state
    store.load(training_tensors(model, optimizer, adapter_only))


def restore_reference(reference: Reference, store: StoredTensors, required: bool) -> None:
    """Load the stored reference, once the model has its weights. Unless one is `required`, they stand in for it.

    A reference holds every weight that has trained since it was taken. So one that it lacks still has the value that it
    had then, and one that it has stays in it, even if that is now frozen.
    """
    stored_names = {name.removeprefix(REFERENCE) for name in store.shapes() if name.startswith(REFERENCE)}
    if required and not stored_names:
        raise PackingError(
            f"This train.objective needs a reference model, and the run that saved {store} kept none. "
            "Give another run.dir, and set run.branch_from to this one."
        )
    reference.reset(also_frozen=stored_names)
    if unloaded := stored_names - reference.copies.keys():
        raise PackingError(
            f"The reference model of {store} has {min(unloaded)}, which this run leaves unused, so it cannot be kept. "
            "Keep model.vision_tower, model.projector and a source with images, or start a new run from an export."
        )
    if stored_names:
        store.load({REFERENCE + name: copy for name, copy in reference.copies.items() if name in stored_names})


def _optimizer_name(weight_name: str, state_key: str) -> str:
    return f"{OPTIMIZER}{weight_name}/{state_key}"
