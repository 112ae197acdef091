"""Some libraries import torch if they find it, which costs seconds that a tokenizer or a log does not need."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType

from packing.config import Config


@contextmanager
def _torch_masked() -> Iterator[None]:
    loaded = sys.modules.get("torch")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if loaded:
            sys.modules["torch"] = loaded
        else:
            del sys.modules["torch"]


def import_without_torch(name: str) -> ModuleType:
    """Where torch is loaded already, a plain import."""
    with nullcontext() if "torch" in sys.modules else _torch_masked():
        return importlib.import_module(name)


def hide_torch(config: Config) -> bool:
    """Leaves transformers without its models, so it is for the command's own process, never for a user's Python.

    Returns whether it did.
    """
    sources = config.data.sources + config.data.eval
    own_code = config.model.trust_remote_code or config.model.module or any(each.transform for each in sources)
    # A branch may run its parent's row functions.
    if own_code or config.run.branch_from or "transformers" in sys.modules:
        return False
    with _torch_masked():  # even if it was loaded, to count GPUs: the models' own imports are still worth sparing
        importlib.import_module("transformers")
    return True


@contextmanager
def torch_hidden(config: Config) -> Iterator[None]:
    """After this, the next import of transformers is a new one, which has its models."""
    hidden = hide_torch(config)
    yield
    for name in [name for name in sys.modules if hidden and name.partition(".")[0] == "transformers"]:
        del sys.modules[name]
