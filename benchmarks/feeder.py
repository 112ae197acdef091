"""The two stages that are one process each: the reader, and the feeder with ranks that do no work."""

import pickle
import resource
import time
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import ray

from benchmarks import corpora
from benchmarks.balance import COST
from benchmarks.common import in_new_process, spec_for, take_turns
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.envelopes import serialize
from packing.runtime.feeder import Feed, _Feeder, start_feeder, steps_from_feeder
from packing.runtime.placement import Pool
from packing.stream.batching.cutting import cut_steps
from packing.stream.batching.micro_batches import Batching
from packing.stream.cursor import Address
from packing.stream.local import local_blocks

RANKS = 8
SIMULATED_RANKS = 4096
SOURCE_COUNTS = (1, 51)
_WARM_UP_TOKENS = 20e6


def _drain(feeder_actor, rank, last_token):
    """Take one rank's steps as fast as they come, and return the stream's tokens a second after the warm-up."""
    began = None
    tokens_at_start = 0
    for step in steps_from_feeder(feeder_actor, rank):
        tokens = step.info.cursor.tokens
        if began is None and tokens > _WARM_UP_TOKENS:
            began = time.monotonic()
            tokens_at_start = tokens
        if began is not None and tokens > last_token:
            return (tokens - tokens_at_start) / (time.monotonic() - began)
    raise RuntimeError("The corpus is too small.")


def _replay_blocks(feeder_state, feed):
    """Make a feeder serve the same few blocks over and over, from its memory."""
    blocks = list(islice(local_blocks(feed.spec, Address(), epochs=1), 8))
    copies = (replace(block, packs=replace(block.packs)) for block in cycle(blocks))  # without their cached properties
    feeder_state.steps = cut_steps(feed.spec, copies, feed.cursor, feed.packs_per_step)


def serve(corpus, seq_len, packs_per_step, alone):
    """Measure the slowest rank's rate. With `alone`, the feeder replays blocks and has no pipeline to wait for."""
    with EmbeddedRay() as embedded:
        spec = spec_for(corpus, seq_len=seq_len)
        embedded.start(cpus=2)
        feed = Feed(
            spec=spec,
            cursor=spec.start(),
            packs_per_step=packs_per_step,
            epochs=1,
            cost=COST,
            batching=Batching(regrouped_tokens=seq_len),
            ranks=RANKS,
            pool=None if alone else Pool(2, 2),
        )
        feeder_actor = start_feeder(feed, ray.get_runtime_context().get_node_id(), readers=RANKS)
        if alone:
            ray.get(feeder_actor.prepare.remote(0))
            ray.get(feeder_actor.__ray_call__.remote(_replay_blocks, feed))
        drain = ray.remote(num_cpus=0)(_drain)
        last_token = 0.95 * spec.epoch.tokens
        rates = ray.get([drain.remote(feeder_actor, rank, last_token) for rank in range(RANKS)])
        return {"tokens_per_s": min(rates)}


def feeder(runs, scratch):
    corpus = corpora.large_text(scratch, 32)

    def contender(seq_len, packs_per_step, alone):
        return partial(in_new_process, serve, corpus, seq_len, packs_per_step, alone)

    contenders = {
        "alone, 64 packs of 2,048": contender(2048, 64, alone=True),
        "alone, 8 packs of 8,192": contender(8192, 8, alone=True),
        "from parquet, 64 of 2,048": contender(2048, 64, alone=False),
    }
    return take_turns(contenders, runs)


def _mixture_spec(corpus, source_count):
    """Make a stream of one corpus under many names. The first has nine tenths of the weight."""
    weights = [1] if source_count == 1 else [0.9] + [0.1 / (source_count - 1)] * (source_count - 1)
    sources = [{"path": corpus, "name": f"s{number}", "weight": weight} for number, weight in enumerate(weights)]
    return spec_for(*sources, seq_len=8192)


def _for_each_mixture(measure, runs, scratch):
    corpus = corpora.large_text(scratch, 32)
    contenders = {f"{count} sources": partial(in_new_process, measure, corpus, count) for count in SOURCE_COUNTS}
    return take_turns(contenders, runs)


def simulate(corpus, source_count):
    """Time the feeder's own work for 4,096 ranks, with each delivery serialized. Ray's calls are left out."""
    spec = _mixture_spec(corpus, source_count)
    feed = Feed(
        spec=spec,
        cursor=spec.start(),
        packs_per_step=SIMULATED_RANKS,
        epochs=None,
        cost=COST,
        batching=Batching(),
        ranks=SIMULATED_RANKS,
        pool=None,
    )
    feeder_state = _Feeder(feed, readers=feed.ranks)
    _replay_blocks(feeder_state, feed)
    began = time.perf_counter()
    for _ in range(2):
        deliveries = feeder_state.make_delivery()
        for delivery in deliveries:
            pickle.dumps(delivery, protocol=5, buffer_callback=lambda _: None)  # arrays go out of band, as in Ray
    seconds = time.perf_counter() - began
    last_step = list(deliveries[-1].steps)[-1]
    return {"tokens_per_s": last_step.info.cursor.tokens / seconds}


def ranks(runs, scratch):
    return _for_each_mixture(simulate, runs, scratch)


def _peak_memory_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def read(corpus, source_count):
    """Time reading and serializing the first 200 blocks. Their bytes count as tokens at the sample's rate."""
    spec = _mixture_spec(corpus, source_count)
    peak_before = _peak_memory_mb()
    bytes_read = 0
    began = time.perf_counter()
    for block in islice(spec.mixture.blocks(Address(), epochs=None), 200):
        bytes_read += sum(chunk.bytes for chunk in block.chunks)
        serialize(block)
    seconds = time.perf_counter() - began
    tokens = bytes_read * spec.epoch.tokens / spec.epoch.bytes
    return {"tokens_per_s": tokens / seconds, "added_mb": _peak_memory_mb() - peak_before}


def reader(runs, scratch):
    return _for_each_mixture(read, runs, scratch)
