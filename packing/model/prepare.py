"""Making a transformers model safe for packed input, or refusing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from packing.errors import PackingError
from packing.model.attention import LayerSetting
from packing.model.backends import KERNELS, Backend, autocast, choose_backend
from packing.model.isolation import Isolation, check_isolation
from packing.model.packed import PackedModel
from packing.model.probe import Refused, probe_attention, probe_logit_map


@dataclass(frozen=True)
class Prepared:
    backend: Backend
    isolation: Isolation


def prepare(
    packed: PackedModel,
    seq_len: int,
    dtype: torch.dtype,
    attention: str = "auto",
    forward_tokens: int = 0,
    weight_gradients: bool = True,
) -> Prepared:
    """Install packed attention and check it. The model is left in training mode."""
    model = packed.model
    device = next(packed.parameters()).device
    try:
        _check_positions(model.config.get_text_config(), seq_len, max(seq_len, forward_tokens))
        with autocast(device, dtype):
            windows, needs = probe_attention(model, packed, device, seq_len)
            packed.logit_map = probe_logit_map(model, packed, device)
        backend = choose_backend(attention, needs, device, dtype)
        for module, window in windows.items():
            module.packing_setting = LayerSetting(backend.name, window)  # type: ignore[assignment]
        isolation = check_isolation(packed, device, dtype, seq_len, weight_gradients)
    except Refused as reason:
        raise PackingError(f"{type(model).__name__} is refused by the isolation check: {reason}.") from None
    packed.train()
    return Prepared(backend, isolation)


def prepare_model(model: Any, seq_len: int, *, dtype: torch.dtype | None = None, attention: str = "auto") -> Any:
    """Make a transformers causal language model safe for packed batches, in place, or raise `PackingError`.

    Call it once the model is on its device, and before wrapping it. `dtype` is the precision that you will compute
    in, if you use autocast. Afterwards the model refuses any input that comes without its boundaries.
    """
    dtype = dtype or model.dtype
    if dtype not in (torch.float32, torch.bfloat16) or attention not in ("auto", *KERNELS):
        raise PackingError(f"dtype should be float32 or bfloat16, and attention auto or one of {', '.join(KERNELS)}.")
    training = model.training
    prepare(PackedModel(model), seq_len, dtype, attention)
    return model.train(training)


def _check_positions(config: Any, seq_len: int, forward_tokens: int) -> None:
    """Refuse what depends on a pack's length, since it shows only in packs far longer than the check's."""
    for rope in _rope_settings(config):
        kind, limit = rope.get("rope_type", ""), seq_len
        if kind == "longrope" or "short_mscale" in rope:
            limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        elif "dynamic" in kind:
            limit = config.max_position_embeddings
        if seq_len > limit:
            raise Refused(
                f"its rotary embedding ({kind}) changes past {limit} positions, so a long document would move "
                f"the logits of a short one in the same pack. Set data.seq_len to {limit} or less"
            )
    if getattr(config, "attn_temperature_tuning", False) and forward_tokens >= config.floor_scale:
        raise Refused(
            "its attention temperature follows a token's place in the pack, not in its document. "
            f"Set data.seq_len and train.forward_tokens below {config.floor_scale}"
        )


def _rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    yield settings
    yield from (each for each in settings.values() if isinstance(each, dict))  # one for each kind of layer
