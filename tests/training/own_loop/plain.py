"""Rows for `packing.Engine`, and what plain transformers makes of them, one row at a time."""

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import packing


def engine_of(model, *overrides):
    return packing.Engine({"model": {"name": str(model), "dtype": "float32"}}, "data.seq_len=64", *overrides)


def rollouts(prompts=3, answers=4, prompt_tokens=30, seed=0):
    """Make token rows with rewards, in an order in which the answers to one prompt lie apart."""
    rng = np.random.default_rng(seed)
    rows = []
    for group in range(prompts):
        prompt = rng.integers(2, 300, prompt_tokens).tolist()
        for number in range(answers):
            answer = [2 + number, *rng.integers(2, 300, rng.integers(1, 7)).tolist()]
            rows.append(
                {
                    "input_ids": prompt + answer,
                    "labels": [-100] * len(prompt) + answer,
                    "group": group,
                    "text": "an answer",
                    "reward": float(rng.random()),
                }
            )
    return [rows[place] for place in rng.permutation(len(rows))]


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_log_probs(model, row):
    """Return [targets], with its gradient."""
    ids = torch.tensor(row["input_ids"])
    labels = torch.tensor(row.get("labels", row["input_ids"]))[1:]
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return log_probs[torch.arange(len(labels)), labels.clamp_min(0)][labels != -100]


def plain_loss(model, rows):
    return -torch.cat([plain_log_probs(model, row) for row in rows]).mean()


def gradient_norm(model):
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


def assert_same_log_probs(actual, expected, tolerance=1e-5):
    assert [len(values) for values in actual] == [len(values) for values in expected]
    assert sum(map(len, expected)), "there is nothing to compare"
    for values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(values, torch.as_tensor(expected_values).detach().numpy(), atol=tolerance, rtol=0)


def exported_weights(engine, folder):
    return load_file(f"{engine.export(folder)}/model.safetensors")
