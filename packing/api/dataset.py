"""The packs as a `ray.data.Dataset`."""

import atexit
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from packing.config.loading import ConfigLike, load_config
from packing.core.errors import PackingError
from packing.runtime.cluster import cluster_pool, ray_session
from packing.runtime.embedded import cores
from packing.runtime.pipeline import packs_dataset
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained

_SPARE_CPUS = 4  # logical ones, so that a few training workers do not starve the pipeline


def dataset(config: ConfigLike, *overrides: str, epoch: int = 1) -> Any:
    """One epoch of packs, lazily, with the columns that `packing pack` writes.

    If no Ray is running, an embedded one is started, and stays until Python exits.
    """
    if type(epoch) is not int or epoch < 1:
        raise PackingError(f"epoch should be a whole number from 1, not {epoch!r}.")
    settings = load_config(config, overrides)
    spec = make_spec(settings.data, open_sources(settings.data), load_pretrained(settings))
    if spec.plan.turns:
        raise PackingError("A lazy dataset cannot follow a schedule of weights. Use `pack` or `Batches` for that.")
    announce(spec)
    with ExitStack() as stack:
        stack.enter_context(ray_session())(cores() + _SPARE_CPUS)
        atexit.register(stack.pop_all().close)
    return packs_dataset(replace(spec, pixels=False), epoch - 1, cluster_pool(settings.data.actors))
