"""Rows of the embedding and the head for tokens that the model has never been trained on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FAINT = 1e-2  # of the median row's norm


def grow_vocabulary(model: Any, size: int, new_tokens: Sequence[int]) -> None:
    if size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(size, mean_resizing=False)
    if new_tokens:  # also those that fall in an embedding's unused padding
        set_to_mean(model, new_tokens, among=min(new_tokens))


@torch.no_grad()
def untrained_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those whose row is next to zero, as weight decay leaves it, or is the copy of another row."""
    found = set()
    for matrix in (each for each in _matrices(model) if each.ndim == 2):
        norms = torch.cat([rows.float().norm(dim=1) for rows in matrix.split(256)])  # with no copy of the whole
        for token in tokens:
            twins = (matrix[norms == norms[token]] == matrix[token]).all(dim=1).sum() > 1
            if twins or norms[token] < _FAINT * norms.median():
                found.add(token)
    return sorted(found)


@torch.no_grad()
def set_to_mean(model: Any, tokens: Sequence[int], among: int | None = None) -> None:
    """Give each token the mean of the other rows, or of the others below `among`."""
    for matrix in _matrices(model):
        others = torch.ones(len(matrix), dtype=torch.bool)
        others[list(tokens)] = False
        matrix[list(tokens)] = matrix[:among][others[:among]].mean(0, dtype=torch.float32).to(matrix.dtype)


def _matrices(model: Any) -> list[Tensor]:
    head = model.get_output_embeddings()
    found = [model.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)]
    return list({id(each): each for each in found if each is not None}.values())
