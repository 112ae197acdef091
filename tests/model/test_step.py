"""What keeps a GPU busy, as far as a CPU can show it."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packing.model.heads.base import CHUNK_LOGITS
from tests.model.tiny import prepared, random_batch


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma3_text", "gpt2"])
def test_a_micro_batch_never_reads_a_tensors_value_on_the_host(kind):
    packed = prepared(kind)[0]
    batch = random_batch([30, 20, 7])
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:  # its tensors have shapes, and no values to read
        tensors = {name: fake.from_tensor(value) for name, value in vars(batch).items() if torch.is_tensor(value)}
        total = packed(replace(batch, **tensors)).total
        total.backward()
        with pytest.raises(DataDependentOutputException):
            total.item()


def test_the_logits_of_a_whole_pass_never_exist(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 5000 * 8)
    packed = prepared("llama", vocab_size=5000)[0]
    batch = random_batch([30, 27])
    rows = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves(result))
            rows.update(tensor.numel() // 5000 for tensor in tensors if tensor.shape[-1:] == (5000,))
            return result

    with Watch():
        packed(batch).total.backward()
    assert max(rows - {packed.model.config.hidden_size}) == 8  # the other is the head's weight, transposed
