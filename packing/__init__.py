"""Train language models on packed sequences. The names in `__all__` are public; every module below is private.

Names are imported on first use: `packing.model` must load without Ray or pydantic, and tokenizer actors without torch.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "Batches": "packing.api.batches",
    "Engine": "packing.api.engine",
    "PackingError": "packing.core.errors",
    "load_config": "packing.api.load_config",
    "prepare_model": "packing.api.prepare_model",
    **{
        name: f"packing.api.{name}"
        for name in ("dataset", "export", "inspect", "pack", "plan", "report", "score", "trace", "train", "verify")
    },
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'packing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
