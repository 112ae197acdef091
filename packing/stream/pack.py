"""`packing pack`: one epoch of packs, as parquet."""

import json
import os
from dataclasses import replace
from typing import Any

from packing.config_file import ConfigLike, load_config
from packing.console import notice
from packing.data.blocks import Address
from packing.data.counts import Counts, add_counts
from packing.data.open_sources import open_sources
from packing.data.pretrained import load_pretrained
from packing.data.readers.listing import MANIFEST
from packing.data.spec import StreamSpec, make_spec
from packing.errors import PackingError
from packing.progress import Progress
from packing.storage import Location, writing_to
from packing.stream.account import describe_account, make_manifest
from packing.stream.cluster import cluster_pool, embedded_pool, has_cluster, ray_session
from packing.stream.pack_files import BlockWriter
from packing.stream.pipeline import Pool, ray_blocks


def pack(config: ConfigLike, *overrides: str, out: str | os.PathLike[str]) -> dict[str, Any]:
    """Write one epoch of packs to the folder `out`, and return its manifest.

    `config` is a YAML file or a dict, and each override is a "key=value".
    """
    settings = load_config(config, overrides)
    folder = Location.of(out)
    if folder.is_file() or folder.children():
        raise PackingError(f"{folder} already exists and is not empty. Delete it, or give another --out.")
    sources = open_sources(settings.data, count_rows=True)
    embedded = None if has_cluster() else embedded_pool(settings.data.actors)
    with ray_session() as start_ray:
        spec = make_spec(settings.data, sources, load_pretrained(settings))
        with writing_to(folder):
            folder.make_folder()
        start_ray(embedded.most if embedded else 0)
        pool = embedded or cluster_pool(settings.data.actors)
        if settings.data.actors == "auto":  # nothing else wants the CPUs, so do not wait for the pool to grow
            blocks = int(sum(each.bytes for each in spec.estimates)) // settings.data.block_bytes
            pool = Pool(min(pool.most, 1 + blocks // 16, 4), pool.most)
        packs, counts = _write(spec, folder, replace(pool, restart=not embedded))
    spec.require_yield(counts)
    manifest = make_manifest(spec, packs, counts)
    with writing_to(folder):
        (folder / MANIFEST).write(json.dumps(manifest, indent=2) + "\n", durable=True)
    notice(f"Packed {manifest['tokens']:,} tokens into {packs:,} packs, {manifest['fill']:.2%} full.")
    notice(describe_account(spec, counts))
    notice(f"The packs are in {folder}")
    return manifest


def _write(spec: StreamSpec, folder: Location, pool: Pool) -> tuple[int, tuple[Counts, ...]]:
    packs, counts = 0, (Counts(),) * len(spec.sources)
    with Progress() as progress:
        for written in ray_blocks(spec, Address(), 1, pool, BlockWriter(folder, spec.sources)):
            packs, counts = packs + written.packs, add_counts(counts, written.counts)
            tokens = sum(each.tokens for each in counts)
            progress.show(f"{packs:,} packs  {tokens:,} tokens", tokens / max(spec.plan.tokens, 1))
    return packs, counts
