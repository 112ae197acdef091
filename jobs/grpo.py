"""GRPO with a loop of your own: python jobs/grpo.py [--steps N] [--out DIR] [key=value ...]

A small model learns which of two numbers is larger. It takes a few minutes on a CPU, and uses any GPUs.
"""

import argparse
import itertools
import random
from statistics import mean
from typing import Any

import packing

CONFIG = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"seq_len": 256},
    "train": {"objective": "grpo", "lr": 2e-5},
}
PROMPTS_PER_STEP = 8
HELD_OUT_PROMPTS = 64
# Without an example, so small a model explains at length, and never earns a reward.
OPENING = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Which is larger, 26 or 73?"},
    {"role": "assistant", "content": "73"},
]


def make_problems() -> list[dict[str, Any]]:
    """Make a row for each pair of numbers. No pair comes twice, even in the other order."""
    rng = random.Random(0)
    problems = []
    for pair in itertools.combinations(range(10, 100), 2):
        first, second = rng.sample(pair, 2)
        question = {"role": "user", "content": f"Which is larger, {first} or {second}?"}
        problems.append({"messages": [*OPENING, question], "answer": str(max(pair))})
    return rng.sample(problems, len(problems))


def sample_and_grade(engine: packing.Engine, problems: list[dict[str, Any]], **sampling: Any) -> list[dict[str, Any]]:
    """An answer earns 1 if it is the right number and nothing else."""
    rollouts = engine.generate(problems, max_tokens=3, **sampling)
    for rollout in rollouts:
        rollout["reward"] = float(rollout["finished"] and rollout["text"] == rollout["prompt"]["answer"])
    return rollouts


def main(steps: int, out: str, overrides: list[str]) -> None:
    problems = make_problems()
    held_out = problems[:HELD_OUT_PROMPTS]
    training = itertools.cycle(problems[HELD_OUT_PROMPTS:])

    with packing.Engine(CONFIG, *overrides) as engine:

        def evaluate() -> None:
            rollouts = sample_and_grade(engine, held_out, n=4, seed=0)
            print(f"step {engine.step}: held-out reward {mean(rollout['reward'] for rollout in rollouts):.3f}")

        evaluate()
        for _ in range(steps):
            rollouts = sample_and_grade(engine, list(itertools.islice(training, PROMPTS_PER_STEP)), n=8)
            metrics = engine.forward_backward(rollouts) | engine.optim_step()
            print("step {step}: reward {reward:.2f}, computed {computed_tokens} of {tokens} tokens".format(**metrics))
        evaluate()
        print(f"The model is in {engine.export(out)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", default="runs/grpo-loop")
    main(**vars(parser.parse_intermixed_args()))
