"""The packs as a `ray.data.Dataset`."""

import atexit
import functools
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from packing.config_file import ConfigLike, load_config
from packing.data.blocks import Address
from packing.data.open_sources import open_sources
from packing.data.pretrained import load_pretrained
from packing.data.source import Source
from packing.data.spec import make_spec
from packing.stream.cluster import cluster_pool, ray_session
from packing.stream.embedded import cores
from packing.stream.pack_files import packs_table
from packing.stream.parcels import unwrap
from packing.stream.pipeline import block_dataset

_SPARE_CPUS = 4  # logical ones, so that a few training workers do not starve the pipeline


def dataset(config: ConfigLike, *overrides: str, epoch: int = 1) -> Any:
    """One epoch of packs, lazily, with the columns that `packing pack` writes.

    If no Ray is running, an embedded one is started, and stays until Python exits.
    """
    settings = load_config(config, overrides)
    spec = make_spec(settings.data, open_sources(settings.data), load_pretrained(settings))
    with ExitStack() as stack:
        stack.enter_context(ray_session())(cores() + _SPARE_CPUS)
        atexit.register(stack.pop_all().close)
    windows = list(spec.plan.windows_from(epoch - 1, 0, epoch))
    pool = cluster_pool(settings.data.actors)
    blocks = block_dataset(spec, windows, Address(epoch - 1), pool)
    blocks.context.target_max_block_size = max(1, spec.config.block_bytes // 2)  # or each pack would be a Ray block
    return blocks.map_batches(
        functools.partial(_rows, spec.sources), batch_size=None, batch_format="pyarrow", num_cpus=0.01
    )


def _rows(sources: tuple[Source, ...], table: pa.Table) -> pa.Table:
    return pa.concat_tables(packs_table(block.packs, sources) for block in unwrap(table))
