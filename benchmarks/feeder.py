"""The two stages that are one process each: the reader, and the feeder with ranks that do no work."""

import pickle
import time
from dataclasses import replace
from itertools import count, islice

from benchmarks import corpora
from benchmarks.common import alternate, fresh, spec_for

RANKS = 8
_WARM_UP = 20e6  # tokens


def _drain(feeder, rank, tokens):
    from packing.runtime.feeder import steps_from_feeder

    began = None
    for share in steps_from_feeder(feeder, rank):
        done = share.info.cursor.tokens
        began = began or (done > _WARM_UP and (time.monotonic(), done))
        if done > tokens:
            return (done - began[1]) / (time.monotonic() - began[0])
    raise RuntimeError("The corpus is too small.")


def _replay(feeder, feed):
    """Gives the feeder the same few blocks over and over, from its memory."""
    from packing.stream.batching.steps import cut_steps
    from packing.stream.cursor import Address
    from packing.stream.pack.block_packer import local_blocks

    made = list(islice(local_blocks(feed.spec, Address(), 1), 8))
    blocks = (replace(made[i % len(made)], packs=replace(made[i % len(made)].packs)) for i in count())
    feeder.steps = cut_steps(feed.spec, blocks, feed.cursor, feed.packs_per_step)


def serve(corpus, seq_len, packs_per_step, alone):
    import ray

    from packing.runtime.embedded import EmbeddedRay
    from packing.runtime.feeder import Feed, start_feeder
    from packing.runtime.placement import Pool
    from packing.stream.batching.cost import Cost
    from packing.stream.batching.micro_batches import Batching

    with EmbeddedRay() as embedded:
        spec = spec_for(corpus, seq_len=seq_len)
        embedded.start(2)
        batching = Batching(None, seq_len)
        feed = Feed(spec, spec.start(), packs_per_step, 1, Cost(4.5e10, 786_432), batching, RANKS, Pool(2, 2))
        node = ray.get_runtime_context().get_node_id()
        feeder = start_feeder(replace(feed, pool=None) if alone else feed, node, RANKS)
        if alone:
            ray.get(feeder.prepare.remote(0))
            ray.get(feeder.__ray_call__.remote(_replay, feed))
        drain = ray.remote(num_cpus=0)(_drain)
        tokens = 0.95 * spec.epoch.tokens
        return {"tokens_per_s": min(ray.get([drain.remote(feeder, rank, tokens) for rank in range(RANKS)]))}


def feeder(runs, scratch):
    corpus = corpora.large_text(scratch, 32)
    return alternate(
        {
            "alone, 64 packs of 2,048": lambda: fresh(serve, corpus, 2048, 64, True),
            "alone, 8 packs of 8,192": lambda: fresh(serve, corpus, 8192, 8, True),
            "from parquet, 64 of 2,048": lambda: fresh(serve, corpus, 2048, 64, False),
        },
        runs,
    )


def _mixture(corpus, sources, seq_len):
    weights = [1] if sources == 1 else [0.9, *[0.1 / (sources - 1)] * (sources - 1)]
    return spec_for(*({"path": corpus, "name": f"s{i}", "weight": w} for i, w in enumerate(weights)), seq_len=seq_len)


def simulate(corpus, sources):
    """The feeder's own work for 4,096 ranks, each one's delivery serialized. Ray's calls are left out."""
    from packing.runtime.feeder import Feed, _Feeder
    from packing.stream.batching.cost import Cost
    from packing.stream.batching.micro_batches import Batching

    spec = _mixture(corpus, sources, 8192)
    feed = Feed(spec, spec.start(), 4096, None, Cost(4.5e10, 786_432), Batching(), 4096, None)
    feeder = _Feeder(feed, feed.ranks)
    _replay(feeder, feed)
    began = time.perf_counter()
    for _ in range(2):
        for delivery in feeder._make():
            pickle.dumps(delivery, 5, buffer_callback=lambda _: None)
    seconds = time.perf_counter() - began
    return {"tokens_per_s": list(delivery.steps)[-1].info.cursor.tokens / seconds}


def ranks(runs, scratch):
    corpus = corpora.large_text(scratch, 32)
    return alternate({f"{n} sources": lambda n=n: fresh(simulate, corpus, n) for n in (1, 51)}, runs)


def read(corpus, sources):
    """The first 200 blocks, serialized, in tokens at the sample's rate."""
    import resource

    from packing.runtime.envelopes import serialize
    from packing.stream.cursor import Address

    spec, began, size = _mixture(corpus, sources, 8192), time.perf_counter(), 0
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for block in islice(spec.plan.blocks(Address(), None), 200):
        size += sum(chunk.bytes for chunk in block.chunks)
        serialize(block)
    return {
        "tokens_per_s": size * spec.epoch.tokens / spec.epoch.bytes / (time.perf_counter() - began),
        "added_mb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3,
    }


def reader(runs, scratch):
    corpus = corpora.large_text(scratch, 32)
    return alternate({f"{n} sources": lambda n=n: fresh(read, corpus, n) for n in (1, 51)}, runs)
