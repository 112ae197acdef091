"""STANDIN_NO_VALUES=1 python -m tests.cuda.standin python -m tests.cuda.flash4_builds [--count-only]

Builds flash-attn 4's kernels for the stand-in's card, from the product's own arguments and on fake tensors. It prints
how many the first call builds, and each shape that builds more. A real run would have to stop for those.
"""

import json
import sys

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from packing.model.attention import flash4
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.tree_layout import MOST_SEGMENTS
from packing.model.batch import Segments

HEADS = {  # query heads, key-value heads, their size, and the options
    "Llama 3 8B": (32, 8, 128, {}),
    "SmolLM2": (9, 3, 64, {}),
    "Qwen3-30B-A3B": (32, 4, 128, {}),
    "Phi-3": (32, 32, 96, {}),
    "Gemma 3": (8, 4, 256, {"window": 1024}),
    "gpt-oss": (64, 8, 64, {"window": 128}),
}


def segments_of(lengths, **more):
    bounds = torch.empty(len(lengths) + 1, dtype=torch.int32, device="cuda")
    return Segments(bounds, bounds, max(*lengths, 2), **more)


def attend(model, lengths, prefix=0, stems=False, image_blocks=False):
    """Run forward and backward on fake tensors. Each segment has `prefix` more keys than queries."""
    heads, key_heads, size, options = HEADS[model]
    key_lengths = [prefix + length for length in lengths]
    shapes = [(sum(lengths), heads), (sum(key_lengths), key_heads), (sum(key_lengths), key_heads)]
    with FakeTensorMode(), torch.no_grad():
        states = tuple(torch.empty(*shape, size, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        segments = segments_of(lengths, keys=segments_of(key_lengths) if prefix else None)
        if stems:
            options = {"causal": False}
        if image_blocks:
            options = options | {"causal": False}
        arguments = (segments, AttentionOptions(size**-0.5, **options))
        output, lse = flash4.flash4_forward(states, *arguments)
        gradients = flash4.flash4_backward(output, states, output, lse, *arguments)
    assert lse.shape == (heads, sum(lengths))
    assert [gradient.shape for gradient in gradients] == [state.shape for state in states]


def later_calls():
    """Yield the lengths and shared prefix of calls that tree_layout.py may make, from a filler to a long document."""
    rng = np.random.default_rng(0)
    for count in (1, 2, 7, 40, MOST_SEGMENTS):
        for longest in (1, 20, 100, 700, 4000, 32768):
            if count * longest < 300_000:
                lengths = rng.integers(1, longest + 1, count).tolist()
                yield lengths, 0
                yield lengths, 900


def main(count_only):
    import cutlass.cute as cute

    built = []
    build = cute.compile

    def build_and_count(kernel, *args, **kwargs):
        built.append(type(kernel).__name__)
        return (lambda *_: None) if count_only else build(kernel, *args, **kwargs)

    cute.compile = build_and_count
    first_builds = 0
    later_builds = []
    for model in HEADS if count_only else ["Llama 3 8B"]:
        attend(model, [11, 1, 17, 6, 16])  # the isolation check's
        first_builds += len(built)
        flash4.build_non_causal_kernels(stems=True, image_blocks=True)
        built.clear()
        for lengths, prefix in later_calls():
            attend(model, lengths, prefix)
            if prefix:
                attend(model, lengths, prefix, stems=True)
                attend(model, lengths, prefix, image_blocks=True)
            if built:
                later_builds.append(f"{model}, {len(lengths)} of up to {max(lengths)} after {prefix}: {built}")
                built.clear()
    print(json.dumps({"first": first_builds, "later": later_builds}))


if __name__ == "__main__":
    main(count_only="--count-only" in sys.argv)
