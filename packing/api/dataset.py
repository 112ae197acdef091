"""The packs as a `ray.data.Dataset`."""

import atexit
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from packing.api.load_config import load_config
from packing.config.loading import ConfigLike
from packing.core.errors import PackingError
from packing.runtime.cluster import ray_session
from packing.runtime.embedded import count_cores
from packing.runtime.pipeline import build_packs_dataset
from packing.runtime.placement import pool_on_cluster
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.initial_model import with_initial_model

_SPARE_CPUS = 4  # logical ones, so that a few training workers do not starve the pipeline


def dataset(config: ConfigLike, *overrides: str, epoch: int = 1) -> Any:
    """Return one epoch of packs as a lazy `ray.data.Dataset`.

    ```python
    packs = packing.dataset("my.yaml", epoch=1)
    ```

    It has the [rows and columns that `pack` writes](outputs.md#columns-of-a-packed-dataset). Epochs count from 1. If
    the sources have weights, a later epoch first reads through the earlier ones. A schedule of weights is refused.

    If no Ray is running, it starts an embedded one, which stays until Python exits.
    """
    if type(epoch) is not int or epoch < 1:
        raise PackingError(f"epoch should be a whole number from 1, not {epoch!r}.")
    settings = with_initial_model(load_config(config, overrides))
    spec = make_spec(settings.data, open_sources(settings.data), load_pretrained(settings))
    if spec.mixture.turns:
        raise PackingError("A lazy dataset cannot follow a schedule of weights. Use `pack` or `Batches` for that.")
    announce(spec)
    _connect_until_exit()
    return build_packs_dataset(replace(spec, pixels=False), epoch - 1, pool_on_cluster(settings.data.actors))


def _connect_until_exit() -> None:
    """Connect to Ray for the rest of the program, since the dataset runs only after it has been returned."""
    with ExitStack() as stack:
        connect = stack.enter_context(ray_session())
        connect(count_cores() + _SPARE_CPUS)
        atexit.register(stack.pop_all().close)
