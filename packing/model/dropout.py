"""Finding the modules that draw random numbers in training: dropout of any kind, and a router's noise."""

import re
from typing import Any

from torch import nn

_NOISE_SETTING = re.compile("drop|jitter|noise")
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def noisy_modules(model: nn.Module) -> list[nn.Module]:
    """List the modules whose `training` flag may switch noise on.

    Many call `F.dropout` or pass a rate to attention themselves. They take that rate from an attribute, from their
    config, or from a dropout layer that they hold.
    """
    return [
        module
        for module in model.modules()
        if any(isinstance(layer, _DROPOUT_LAYERS) and layer.p > 0 for layer in (module, *module.children()))
        or _has_noise_setting(module)
        or _has_noise_setting(getattr(module, "config", None))
    ]


def _has_noise_setting(holder: Any) -> bool:
    settings = getattr(holder, "__dict__", {})
    return any(
        isinstance(value, float) and value > 0 and _NOISE_SETTING.search(name) for name, value in settings.items()
    )
