"""Attention in which an image's tokens see each other both ways, against the mask written out."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from packing.core.columns import IMAGE_KEYS
from packing.core.image_spans import Image
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.varlen import KERNELS, attend_with_blocks
from packing.model.batch import make_batch
from packing.model.isolation.vision_check import pack_with_images
from packing.model.vision import image_blocks
from tests.model.tiny import largest_error


def blocks_error(backend, device, dtype, window):
    """Return the largest relative error, among the output and the gradients."""
    large = Image(2, "", 140, 0)
    small = Image(4, "", 9, 0)
    text = np.arange(3, 8)
    packs = pack_with_images([[text], [text, large, text, small, text], [text, small]], token=1)
    batch = make_batch(packs.ids, packs.labels, packs.lengths, device, images=packs)
    keys = packs.column(IMAGE_KEYS)
    segments = replace(batch.segments, blocks=image_blocks(batch.images, keys, device))

    places = np.arange(len(keys))
    documents = np.repeat(range(3), packs.lengths)
    behind = places[:, None] - places
    same_image = (keys[:, None] // 2 == keys // 2) & (keys > 0)
    seen = (documents[:, None] == documents) & ((behind >= 0) | same_image) & (behind < (window or len(keys)))
    torch.manual_seed(0)
    *states, grad_output = (torch.randn(len(keys), heads, 64, device=device).bfloat16() for heads in (4, 2, 2, 4))

    def in_two_passes(*leaves):
        return attend_with_blocks(KERNELS[backend], *leaves, segments, AttentionOptions(window=window))

    def with_the_mask(*leaves):
        heads_first = (leaf.transpose(0, 1) for leaf in leaves)
        mask = torch.tensor(seen, device=device)
        return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)

    def results(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in states]
        output = attend(*leaves).float()
        return output, *torch.autograd.grad(output, leaves, grad_output.float())

    return largest_error(results(in_two_passes, dtype), results(with_the_mask, torch.float32))
