"""An objective of your own: advantage-weighted training on scored rollouts, rows with an `advantage` column.

packing train jobs/chat.yaml train.objective=jobs.advantage:weighted 'data.keep_columns=[advantage]'
"""

from typing import Any

from torch import Tensor


def weighted(log_probs: Tensor, targets: Any, step: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """Return one micro-batch's part of the loss, and its part of the metric `advantage`.

    The parts are summed over the step, so each is divided by a count of the whole step.
    """
    advantages = targets.columns["advantage"]  # one for each target, like log_probs
    loss = -(advantages * log_probs).sum() / max(step.target_tokens, 1)
    by_example = advantages.new_zeros(targets.num_examples).index_put((targets.example,), advantages)
    return loss, {"advantage": by_example.sum() / step.examples}
