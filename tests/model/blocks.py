"""Attention in which an image's tokens see each other both ways, against the mask written out."""

from dataclasses import replace

import numpy as np
import torch

from packing.core.image_spans import IMAGE_KEYS, Image
from packing.model.attention.kernels import Options
from packing.model.attention.varlen import KERNELS, with_blocks
from packing.model.isolation.vision_check import made_up
from packing.model.packed import make_batch
from packing.model.vision import _blocks


def blocks_error(backend, device, dtype, window):
    """The largest, of the output and of each gradient."""
    first, second, text = Image(2, "", 140, 0), Image(4, "", 9, 0), np.arange(3, 8)
    packs = made_up([[text], [text, first, text, second, text], [text, second]], token=1)
    batch, keys = (
        make_batch(packs.ids, packs.labels, packs.lengths, device, images=packs),
        packs.token_columns[IMAGE_KEYS],
    )
    segments = replace(batch.segments, blocks=_blocks(batch.images, keys, device))
    places, owners = np.arange(len(keys)), np.repeat(range(3), packs.lengths)
    behind, same_image = places[:, None] - places, (keys[:, None] // 2 == keys // 2) & (keys > 0)
    seen = (owners[:, None] == owners) & ((behind >= 0) | same_image) & (behind < (window or len(keys)))
    torch.manual_seed(0)
    *states, outer = (torch.randn(len(keys), heads, 64, device=device).bfloat16() for heads in (4, 2, 2, 4))

    def dense(*leaves):
        mask, heads_first = torch.tensor(seen, device=device), (each.transpose(0, 1) for each in leaves)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)

    def results(attend, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in states]
        output = attend(*leaves).float()
        return output, *torch.autograd.grad(output, leaves, outer.float())

    found = results(lambda *leaves: with_blocks(KERNELS[backend], *leaves, segments, Options(window=window)), dtype)
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, results(dense, torch.float32), strict=True))
