"""STANDIN_NO_VALUES=1 python -m tests.cuda.standin python -m benchmarks.longest [TOKENS ...] [--qlora] [--eager]

The memory of a training step and an evaluation on one document, with LoRA and offloading, by torch's real allocator.
With no TOKENS, it finds the longest document whose tensors fit in the share of the card that `plan` allows. It reads no
value, so it runs on the stand-in GPU, whose card STANDIN_GPU chooses, as well as on a real one.
"""

import argparse
import gc
import json
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.shapes import shape
from packing.engine.allocator import use_expandable_segments
from packing.engine.layers.offload import OffloadSize
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.engine.warm_up import try_and_compile
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import usable_memory
from packing.stream.batching.steps import RankStep
from tests.cuda.unchecked import GPU, take_step, unchecked_engine

_PROBES = (32768, 65536)
_ROUNDING = 1000


@dataclass(frozen=True)
class Measurement:
    tokens: int
    peak_gb: float  # of tensors
    usable_gb: float
    reserved_gb: float
    host_gb: float


def measure(blueprint, tokens, **settings):
    """Take a step of two such documents, a second step beside the optimizer's state, and an evaluation."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    objective = NextToken()
    engine = unchecked_engine(blueprint, EngineSettings(tokens, **settings).lightest(ranks=1))
    try_and_compile(engine, objective, trial=False)
    document = random_packs([tokens], vocab_size=99)
    take_step(engine, objective, [random_packs([64], vocab_size=99)])
    take_step(engine, objective, [document, document])
    engine.forward(RankStep.made_up([document]), objective)
    host_bytes = OffloadSize.of(engine.model, engine.settings, engine.dtype).total_bytes
    return Measurement(
        tokens=tokens,
        peak_gb=torch.cuda.max_memory_allocated() / 1e9,
        usable_gb=usable_memory(torch.cuda.mem_get_info()[1], ranks=1) / 1e9,
        reserved_gb=torch.cuda.max_memory_reserved() / 1e9,
        host_gb=host_bytes / 1e9 if engine.settings.offload else 0,
    )


def find_longest(measure_length):
    """Draw a line through the last two measurements, until the length that it gives fits and no longer grows."""
    earlier, last = map(measure_length, _PROBES)
    while True:
        gb_per_token = (last.peak_gb - earlier.peak_gb) / (last.tokens - earlier.tokens)
        room = (last.usable_gb - last.peak_gb) / gb_per_token
        if 0 <= room < 0.01 * last.tokens + _ROUNDING:
            return last
        earlier = last
        while last is earlier:
            try:
                last = measure_length(int((earlier.tokens + room) // _ROUNDING * _ROUNDING))
            except torch.OutOfMemoryError:  # the peak has moved to a place where it grows faster
                room /= 2


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tokens", type=int, nargs="*")
    parser.add_argument("--model", default="Qwen3-8B")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quicker look")
    parser.add_argument("--qlora", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--no-offload", action="store_true")
    options = parser.parse_args()
    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    blueprint = Blueprint(shape(options.model, **changes), adapter=Adapter(16), quantized=options.qlora)
    use_expandable_segments(GPU)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)

    def measure_length(tokens):
        measurement = measure(blueprint, tokens, offload=not options.no_offload, compile=not options.eager)
        print(json.dumps(asdict(measurement)), flush=True)
        return measurement

    for tokens in options.tokens:
        measure_length(tokens)
    if not options.tokens:
        print(f"The longest document has {find_longest(measure_length).tokens:,} tokens.")


if __name__ == "__main__":
    main()
