"""Texts get the ids that AutoTokenizer gives them, whichever library does the work."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from packing.tokenization import encoder as encoder_module
from packing.tokenization.encoder import Encoder, checked_encoder
from packing.tokenization.tokenizer import describe_tokenizer
from tests.support import (
    config_of,
    documents_of,
    epoch_of,
    segments_of,
    sentences,
    shared_data,
    write,
)


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
def test_a_text_ends_in_exactly_one_eos_which_is_a_target(model, tmp_path, frame):
    folder = shutil.copytree(model, tmp_path / "model")
    reference = AutoTokenizer.from_pretrained(model)
    reference.backend_tokenizer.post_processor = processors.TemplateProcessing(
        frame, special_tokens=[("</s>", 0), ("<s>", 1)]
    )
    reference.save_pretrained(folder)
    texts = ["the cat", "", "a dog</s>", "", "sky"]
    documents = documents_of(config_of(folder, write(tmp_path / "a.parquet", text=texts)))
    reference_ids = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    assert ("<s>" in frame) == (reference_ids[0][0] == 1) and ("</s>" in frame) == (reference_ids[0][-1] == 0)
    assert [ids for ids, _ in documents] == [[*(token for token in ids if token != 0), 0] for ids in reference_ids]
    assert all(labels == [-100, *ids[1:]] for ids, labels in documents)


def test_a_document_that_fastokens_refuses_falls_back_alone(smollm):
    texts = ["plain text", "a byte \x04 that the vocabulary lacks", "more text"]
    reference = AutoTokenizer.from_pretrained(smollm)
    encoder = checked_encoder(describe_tokenizer(reference, 49152), reference, texts)
    assert encoder.tokenizer.fast
    with pytest.raises(ValueError):
        encoder._fast.encode(texts[1])
    ids, lengths = encoder.encode(texts)
    assert [text_ids.tolist() for text_ids in np.split(ids, np.cumsum(lengths)[:-1])] == reference(texts)["input_ids"]


def test_other_ids_from_fastokens_mean_a_fallback_with_a_notice(tokenizer, monkeypatch, capsys):
    class Wrong:
        def encode_batch_flat(self, texts, *_):
            return np.zeros(len(texts), np.uint32).tobytes(), np.arange(len(texts) + 1).tobytes()

    monkeypatch.setattr(Encoder, "_fast", Wrong())
    encoder = checked_encoder(describe_tokenizer(tokenizer, 320), tokenizer, ["the cat"])
    assert encoder.encode(["the cat"])[0].tolist() == tokenizer("the cat")["input_ids"]
    assert "other ids" in capsys.readouterr().err


def unigram():
    backend = Tokenizer(models.Unigram())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        sentences(99),
        trainers.UnigramTrainer(special_tokens=["</s>", "?"], unk_token="?", show_progress=False),
    )
    backend.enable_truncation(4)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_a_tokenizer_that_fastokens_lacks_still_gives_its_own_ids(capsys):
    reference = unigram()
    text = sentences(1, seed=3)[0] * 5
    encoder = checked_encoder(describe_tokenizer(reference, 999), reference, [text])
    assert encoder.encode([text])[0].tolist() == reference(text)["input_ids"]
    assert "slower" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(tokenizer, monkeypatch, kind):
    reference = tokenizer if kind == "bytes" else unigram()
    monkeypatch.setattr(encoder_module, "_PIECE_CHARS", 200)
    monkeypatch.setattr(encoder_module, "_CONTEXT_CHARS", 50)
    text = "  \n".join(sentences(99)) + "x" * 500
    encoder = Encoder(replace(describe_tokenizer(reference, 999), fast=False))
    assert len(list(encoder._encode_in_pieces(text))) > 10
    assert encoder.encode([text])[0].tolist() == reference(text)["input_ids"]


@pytest.mark.parametrize(("block_bytes", "fill"), [(4 << 20, 0.992), (16 << 20, 0.995)])
def test_real_text_fills_its_packs(smollm, block_bytes, fill):
    packs, counts = epoch_of(config_of(smollm, shared_data("text"), seq_len=2048, block_bytes=block_bytes))
    assert counts.tokens == counts.input_tokens
    assert counts.tokens / len(packs) / 2048 >= fill


def test_real_text_has_the_ids_of_autotokenizer(smollm):
    file = shared_data("text/eips.parquet")
    packs, _ = epoch_of(config_of(smollm, file, seq_len=2048))
    reference_ids = AutoTokenizer.from_pretrained(smollm)(pq.read_table(file)["text"].to_pylist())["input_ids"]
    expected = [
        (row, [*ids, 2][i : i + 2048]) for row, ids in enumerate(reference_ids) for i in range(0, len(ids) + 1, 2048)
    ]
    assert sorted((origin[2], ids) for origin, ids, _ in segments_of(packs)) == sorted(expected)
