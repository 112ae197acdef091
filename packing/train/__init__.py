"""The Ray Train job, the training loop and its metrics.

`packing.train` names both this package and the function that trains, so the package can be called.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packing.config_file import ConfigLike
    from packing.train.result import Result


class _Train(ModuleType):
    def __call__(self, config: "ConfigLike", *overrides: str) -> "Result":
        """Train a model. `config` is a YAML file or a dict, and each override is a "key=value"."""
        from packing.train.driver import train

        return train(config, *overrides)


sys.modules[__name__].__class__ = _Train
