"""Train language models on packed sequences.

Names are imported on first use: `packing.model` must load without Ray or pydantic, and tokenizer
actors without torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Batches": "packing.train.own_loop",
    "PackingError": "packing.errors",
    "dataset": "packing.stream.dataset",
    "export": "packing.train.export",
    "inspect": "packing.report.inspection",
    "load_config": "packing.config_file",
    "pack": "packing.stream.pack",
    "plan": "packing.api.plan",
    "prepare_model": "packing.model.prepare",
    "trace": "packing.report.tracing",
    "verify": "packing.report.verification",
}
__all__ = [*_HOMES, "report", "train"]


def __getattr__(name: str) -> Any:
    if name in ("report", "train"):
        return importlib.import_module(f"packing.{name}")  # a package that can be called
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'packing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
