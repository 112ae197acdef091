"""python -m benchmarks [CASE ...] [--runs N] [--out FILE]"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import (
    balance,
    distillation,
    faults,
    feedback,
    feeder,
    groups,
    grpo,
    host,
    images,
    memory,
    merge,
    modelled,
    own_loop,
    packer,
    prepare,
    quality,
    quantized_again,
    start,
    steps,
    training,
    tree_attention,
)
from benchmarks.common import describe_machine, print_results

# Each is called with the number of runs and a scratch folder.
CASES = {
    "text": prepare.text,
    "text-once": prepare.text_once,
    "chats": prepare.chats,
    "chats-once": prepare.chats_once,
    "packer": packer.packer,
    "feeder": feeder.feeder,
    "ranks": feeder.ranks,
    "reader": feeder.reader,
    "start": start.start,
    "memory": memory.memory,
    "merge": merge.merge,
    "quantized-again": quantized_again.quantized_again,
    "images": images.images,
    "training": training.training,
    "tuned": training.tuned,
    "shared-calls": steps.shared_calls,
    "shared-pairs": steps.shared_pairs,
    "shared-text": steps.shared_text,
    "shared-hybrid": steps.shared_hybrid,
    "tree-attention": tree_attention.tree_attention,
    "groups": groups.epoch,
    "group-savings": groups.savings,
    "dpo": steps.dpo,
    "reward": feedback.reward,
    "kto": feedback.kto,
    "grpo": grpo.grpo,
    "distill": distillation.distill,
    "distill-quality": distillation.distill_quality,
    "engine": own_loop.overhead,
    "hybrid": steps.hybrid,
    "modelled": modelled.modelled,
    "host": host.host,
    "published": modelled.published,
    "balance": balance.balance,
    "quality": quality.quality,
    "seek": faults.seek,
    "soak": faults.soak,
}


def main():
    parser = argparse.ArgumentParser(description="Run benchmarks, each beside its peer.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")

    results = {"machine": describe_machine()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:  # cases share the corpora that they make there
        for case in options.cases or CASES:
            results[case] = CASES[case](options.runs, Path(scratch))
            print_results(case, results[case])
            options.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
