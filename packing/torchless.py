"""Some libraries import torch if they find it, which costs seconds that a tokenizer or a log does not need."""

import importlib
import sys
from types import ModuleType

from packing.config import Config

_hidden = False


def import_without_torch(name: str) -> ModuleType:
    """Where torch is loaded already, a plain import."""
    if "torch" in sys.modules:
        return importlib.import_module(name)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["torch"]


def hide_torch(config: Config) -> None:
    """Leaves transformers without its models, so it is for the command's own process, never for a user's Python."""
    global _hidden
    sources = config.data.sources + config.data.eval
    own_code = config.model.trust_remote_code or config.model.module or any(each.transform for each in sources)
    # A branch may run its parent's row functions.
    if not (own_code or config.run.branch_from) and not {"torch", "transformers"} & set(sys.modules):
        import_without_torch("transformers")
        _hidden = True


def reveal_torch() -> None:
    """The next import of transformers is a new one, which has its models."""
    global _hidden
    if _hidden:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
        _hidden = False
