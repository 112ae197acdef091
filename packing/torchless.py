"""transformers imports torch if it finds it, which costs seconds that a config and a tokenizer do not need.

This tampers with imports, so it is for the command's own process, never for a user's Python.
"""

import importlib
import sys

from packing.config import Config

_hidden = False


def hide_torch(config: Config) -> None:
    global _hidden
    sources = config.data.sources + config.data.eval
    own_code = config.model.trust_remote_code or config.model.module or any(each.transform for each in sources)
    # A branch may run its parent's row functions.
    if not (own_code or config.run.branch_from) and not {"torch", "transformers"} & set(sys.modules):
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("transformers")
        finally:
            del sys.modules["torch"]
        _hidden = True


def reveal_torch() -> None:
    """The next import of transformers is a new one, which has its models."""
    global _hidden
    if _hidden:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
        _hidden = False
