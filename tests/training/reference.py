"""The plain transformers loop, over separate documents, that a run must equal."""

from itertools import islice

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support import segments_of


def summed_losses(model, packs):
    """Yield the summed loss and the number of targets of each segment, which the model sees alone."""
    for _, ids, labels in segments_of(packs):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total = F.cross_entropy(logits, torch.tensor(labels[1:], dtype=torch.long), reduction="sum")
        yield total, sum(label != -100 for label in labels)


def mean_loss(model, packs):
    """Return the loss of the packs as a mean over their targets."""
    totals, counts = zip(*summed_losses(model, packs), strict=True)
    return sum(totals) / sum(counts)


def plain_loop(folder, steps, rates):
    """Train a step for each learning rate. Return each step's loss, each step's gradient norm, and the model."""
    assert rates, "there is no step to compare"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.01},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups)
    losses = []
    norms = []
    for rate, step in zip(rates, islice(steps, len(rates)), strict=True):
        loss = mean_loss(model, step.packs)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model
