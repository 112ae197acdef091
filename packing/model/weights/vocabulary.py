"""Embedding and head rows for tokens that the model has never been trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

_FAINT_NORM = 1e-2  # of the median row's norm
_NEAR_DISTANCE = 2e-2  # of the row's own norm: several times what bfloat16 rounds off
_ROWS_AT_A_TIME = 1024  # so that no float32 copy of a whole matrix is made


def grow_vocabulary(model: PreTrainedModel, size: int, new_tokens: Sequence[int]) -> None:
    """Give the model at least `size` rows, and start each new token from the mean of the old rows."""
    if size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(size, mean_resizing=False)
    if new_tokens:  # even without a resize: they may fall in an embedding's unused padding
        set_to_mean(model, new_tokens, among=min(new_tokens))


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row in the embedding or the head looks untrained, in order."""
    if not len(tokens):
        return []
    token_ids = torch.tensor(tokens, dtype=torch.long)
    is_untrained = torch.zeros(len(tokens), dtype=torch.bool)
    for tensor in _tensors_by_token(model):
        if tensor.ndim == 2:
            is_untrained |= _looks_untrained(tensor, token_ids)
    return sorted(token_ids[is_untrained].tolist())


def _looks_untrained(matrix: Tensor, token_ids: Tensor) -> Tensor:
    """For each token, whether its row of `matrix` [vocabulary, hidden] is next to zero or next to another row.

    Weight decay leaves an unused row next to zero. In the head, the rows of tokens that never occur all get the same
    updates, and end up nearly equal.
    """
    token_rows = matrix[token_ids].float()  # [tokens, hidden]
    token_norms = token_rows.norm(dim=1)
    all_norms = []
    near_rows = torch.zeros(len(token_ids))  # each row counts itself
    for stored_rows in matrix.split(_ROWS_AT_A_TIME):
        rows = stored_rows.float()
        all_norms.append(rows.norm(dim=1))
        near_rows += (torch.cdist(token_rows, rows) <= _NEAR_DISTANCE * token_norms[:, None]).sum(dim=1)
    is_faint = token_norms < _FAINT_NORM * torch.cat(all_norms).median()
    return is_faint | (near_rows > 1)


@torch.no_grad()
def set_to_mean(model: PreTrainedModel, tokens: Sequence[int], among: int | None = None) -> None:
    """Give each token the mean of the other tokens' rows. With `among`, only ids below it count for the mean."""
    for tensor in _tensors_by_token(model):
        is_other = torch.ones(len(tensor), dtype=torch.bool)
        is_other[list(tokens)] = False
        mean = tensor[:among][is_other[:among]].mean(dim=0, dtype=torch.float32)
        tensor[list(tokens)] = mean.to(tensor.dtype)


def _tensors_by_token(model: PreTrainedModel) -> list[Tensor]:
    """The embedding, the head's weight unless the two are tied, and the head's bias if it has one."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tensors = [embedding.weight]
    if head is not None and head.weight is not embedding.weight:
        tensors.append(head.weight)
    if getattr(head, "bias", None) is not None:
        tensors.append(head.bias)
    return tensors
