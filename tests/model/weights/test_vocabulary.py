import pytest
import torch

from packing.model.weights.vocabulary import grow_vocabulary, set_to_mean, untrained_tokens
from tests.model.tiny import VOCAB, tiny_model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("first", [VOCAB, VOCAB - 5], ids=["past the end", "in the padding"])
def test_new_tokens_start_from_the_mean(tied, first):
    model = tiny_model("llama", tie_word_embeddings=tied)
    before = [layer.weight[:first].clone() for layer in (model.get_input_embeddings(), model.lm_head)]
    grow_vocabulary(model, max(VOCAB, first + 2), [first, first + 1])
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert model.config.vocab_size == max(VOCAB, first + 2)
    for layer, old in zip((model.get_input_embeddings(), model.lm_head), before, strict=True):
        assert torch.equal(layer.weight[:first], old)
        torch.testing.assert_close(layer.weight[first : first + 2], old.mean(0).expand(2, -1))


@torch.no_grad()
def test_faint_and_copied_rows_are_untrained():
    model = tiny_model("llama")
    model.get_input_embeddings().weight[5] = 1e-20
    model.lm_head.weight[7] = model.lm_head.weight[90]
    assert untrained_tokens(model, [4, 5, 6, 7]) == [5, 7]
    set_to_mean(model, [5])
    assert untrained_tokens(model, [4, 5, 6]) == []
