import json
import os
import re
import shutil
import sys
import time
from unittest.mock import Mock

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from packing.core.columns import LOSS_WEIGHTS
from packing.core.errors import PackingError
from packing.runtime import pipeline
from packing.runtime.compat import Pacing
from packing.runtime.pipeline import ray_blocks
from packing.runtime.placement import Pool
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from tests.formats.chats import jsonl
from tests.model.tiny import tiny_model
from tests.processes import alive
from tests.support import ROOT, config_of, epoch_of, sentences, spec_of, steps_of, write
from tests.training.reference import summed_losses

pytestmark = pytest.mark.usefixtures("cluster")


def digests_of(blocks):
    digests = [block.packs.digest() for block in blocks]
    assert digests
    return digests


def test_one_actor_and_two_write_the_same_packs_as_no_ray(model, corpus, tokenizer, tmp_path):
    config = config_of(model, corpus, block_bytes=1500, overlong="truncate")
    manifest = packing.pack(config, "data.actors=1", out=tmp_path / "one")
    assert packing.pack(config, "data.actors=2", out=tmp_path / "two") == manifest
    table = pq.read_table(tmp_path / "one")
    assert table.equals(pq.read_table(tmp_path / "two"))
    assert table["input_ids"].combine_chunks().flatten().to_pylist() == epoch_of(config)[0].ids.tolist()

    assert manifest == json.loads((tmp_path / "one/_manifest.json").read_text())
    assert manifest["input_tokens"] == manifest["tokens"] + manifest["truncated_tokens"] > manifest["tokens"]
    assert manifest["fill"] == manifest["tokens"] / (len(table) * 64)
    assert manifest["rows"] == manifest["sources"]["corpus"]["rows"] == 300
    for pack in table.to_pylist()[:20]:
        ids = []
        labels = []
        for file, row in zip(pack["files"], pack["rows"], strict=True):
            document = [*tokenizer(pq.read_table(corpus / file)["text"][row].as_py())["input_ids"], 0][:64]
            ids.append(document)
            labels += [-100, *document[1:]]
        assert pack["input_ids"] == [token for document in ids for token in document]
        assert pack["position_ids"] == [position for document in ids for position in range(len(document))]
        assert (pack["labels"], pack["seq_lengths"], set(pack["sources"])) == (
            labels,
            list(map(len, ids)),
            {"corpus"},
        )


def test_an_existing_output_is_not_overwritten(model, corpus, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(PackingError, match="not empty"):
        packing.pack(config_of(model, corpus), out=tmp_path)
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_a_bad_row_that_the_sample_missed_stops_the_pipeline_plainly(model, tmp_path):
    texts = ["a b"] * 400_000
    texts[350_000] = None
    config = config_of(model, write(tmp_path / "a.parquet", text=texts))
    spec_of(config)
    with pytest.raises(PackingError, match=r"^\S+a\.parquet, row 350000: 'text' is null"):
        packing.pack(config, out=tmp_path / "out")
    assert not (tmp_path / "out/_manifest.json").exists()


def test_packed_output_is_trained_on_as_it_is(model, corpus, tmp_path):
    config = config_of(model, corpus, block_bytes=3000)
    packing.pack(config, out=tmp_path / "out")
    original = epoch_of(config)[0]
    assert epoch_of(config_of(model, tmp_path / "out", shuffle=False, block_bytes=999))[0].digest() == original.digest()
    shuffled = epoch_of(config_of(model, tmp_path / "out", corpus, seq_len=99, packing="wrap"))[0]
    digests = [{packs.slice(i, i + 1).digest() for i in range(len(packs))} for packs in (original, shuffled)]
    assert digests[0] < digests[1]
    with pytest.raises(PackingError, match="the length that the data was packed at"):
        epoch_of(config_of(model, tmp_path / "out", seq_len=32))


def test_one_row_group_is_shared_by_both_actors_and_neither_imports_torch(model, tmp_path):
    driver = os.getpid()

    def report(row):
        if os.getpid() != driver:
            (tmp_path / f"{os.getpid()}.pid").write_text(str("torch" in sys.modules))
            while len(list(tmp_path.glob("*.pid"))) < 2:  # so that neither can finish before the other has started
                time.sleep(0.05)
        return row

    source = {"path": write(tmp_path / "a.parquet", text=sentences(1000)), "transform": report}
    assert list(ray_blocks(spec_of(config_of(model, source, block_bytes=1024)), Address(), 1, Pool(2, 2)))
    assert [file.read_text() for file in tmp_path.glob("*.pid")] == ["False"] * 2


def test_a_consumer_that_pauses_stops_the_reading(model, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    counts = []  # of the cache's entries, at each turn of Ray Data's scheduler
    monkeypatch.setattr(
        Pacing, "on_execution_step", lambda *_: counts.append(len(list(cache.rglob("*.arrow")))) or time.sleep(0.05)
    )
    file = write(tmp_path / "a.parquet", 500, text=sentences(100_000))
    spec = spec_of(config_of(model, file, block_bytes=1 << 16, cache_dir=str(cache)))
    blocks = ray_blocks(spec, Address(), 1, Pool(1, 1))
    next(blocks)
    counts.clear()
    while len(counts) < 40 or len(set(counts[-40:])) > 1:  # until the scheduler has had 40 turns, and made nothing
        time.sleep(0.05)
    assert 0 < counts[-1] / 32 < 60 < spec.estimates[0].bytes / (1 << 16) / 1.5  # an entry is a 32nd of a block
    blocks.close()


def test_a_short_run_prepares_little_and_gets_more_if_it_asks(model, corpus, monkeypatch):
    build = Mock(wraps=pipeline.build_block_dataset)
    monkeypatch.setattr(pipeline, "build_block_dataset", build)
    spec = spec_of(config_of(model, corpus))
    blocks = ray_blocks(spec, Address(), 2, Pool(1, 1), wanted_packs=1)
    assert digests_of(blocks) == digests_of(local_blocks(spec, Address(), 2))
    assert build.call_count == 2


def test_a_reader_that_dies_is_replaced_where_it_was(model, tmp_path):
    spec = spec_of(config_of(model, write(tmp_path / "a.parquet", 500, text=sentences(100_000)), block_bytes=1 << 15))
    blocks = ray_blocks(spec, Address(), 1, Pool(1, 1))
    first = next(blocks)
    (reader,) = alive(psutil.Process().children(recursive=True), "ray::MapBatches(_read)")
    reader.kill()
    assert digests_of([first, *blocks]) == digests_of(local_blocks(spec, Address(), 1))


def test_stages_are_packed_as_they_are_trained_on_and_keep_their_names(model, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("packing.stream.pack.output._FILE_BYTES", 30_000)
    weights = {"web": [[0, 1], [6000, 0.5]], "code": [[0, 0], [6000, 0.5]]}
    sources = [
        {"name": k, "path": str(corpus / f"{i}.parquet"), "weight": w} for i, (k, w) in enumerate(weights.items())
    ]
    config = config_of(model, *sources, block_bytes=2000)
    manifest = packing.pack(config, out=tmp_path / "out")
    steps = list(steps_of(spec_of(config)))
    files = sorted((tmp_path / "out").glob("*.parquet"))
    assert 1 < len(files) < 6 and all(file.stat().st_size >= 30_000 for file in files[:-1])
    again = list(steps_of(spec_of(config_of(model, tmp_path / "out", shuffle=False))))
    assert [(step.info.digest, step.info.source_targets) for step in again] == [
        (step.info.digest, step.info.source_targets) for step in steps
    ]
    assert again[-1].info.cursor.source_tokens == {
        name: source["tokens"] for name, source in manifest["sources"].items()
    }
    mixed = spec_of(config_of(model, tmp_path / "out", corpus, {"path": str(tmp_path / "out"), "name": "all"}))
    tokens = list(steps_of(mixed))[-1].info.cursor.source_tokens
    assert list(tokens) == ["web", "code", "corpus", "all"] and tokens["all"] == tokens["web"] + tokens["code"]


def test_max_tokens_stops_at_the_pack_that_reaches_it(model, corpus, tmp_path):
    config = config_of(model, corpus, block_bytes=9000, seq_len=256)
    manifest = packing.pack(config, out=tmp_path / "out", max_tokens=7e3)
    table = pq.read_table(tmp_path / "out")
    ids = [token for pack in table["input_ids"].to_pylist() for token in pack]
    assert 7000 <= manifest["tokens"] == manifest["input_tokens"] == len(ids) < 7256 and manifest["packs"] == len(table)
    assert ids == epoch_of(config)[0].ids[: len(ids)].tolist()
    assert manifest["rows"] == sum(map(len, table["rows"].to_pylist()))
    with pytest.raises(PackingError, match="--max-tokens should be a number from 1"):
        packing.pack(config, out=tmp_path / "other", max_tokens=0)


def test_weights_that_the_sample_missed_are_in_every_file_and_are_read_back(model, tmp_path, monkeypatch):
    monkeypatch.setattr("packing.stream.read.sample._TOKENIZED_ROWS", 5)
    rows = [{"text": text} for text in sentences(200)] + [{"text": "a cat", "weight": 0.5}]
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows), block_bytes=3000)
    assert not spec_of(config).remarks.weighted
    packing.pack(config, out=tmp_path / "out")
    schemas = [pq.read_schema(file) for file in (tmp_path / "out").glob("*.parquet")]
    assert len(schemas) == 2 and schemas[0] == schemas[1] and "loss_weights" in schemas[0].names
    again = epoch_of(config_of(model, tmp_path / "out", shuffle=False))[0]
    assert again.digest() == epoch_of(config)[0].digest() and again.column(LOSS_WEIGHTS).min() == 0.5


@pytest.fixture(scope="module")
def packed(cluster, model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "packed"
    packing.pack(config_of({"name": str(model), "add_tokens": ["<a>"]}, corpus / "0.parquet"), out=folder)
    return folder


def test_packs_are_refused_under_a_tokenizer_that_reads_their_ids_otherwise(model, packed, tmp_path):
    def opens(source, *tokens):
        return spec_of(config_of({"name": str(model), "add_tokens": tokens}, source))

    assert not opens(packed, "<a>", "<b>").remarks.ignored
    copy = shutil.copy(next(packed.glob("*.parquet")), tmp_path / "a.parquet")
    for source, tokens in [(packed, ["<b>", "<a>"]), (packed, []), (copy, ["<b>"])]:
        with pytest.raises(PackingError, match=r"\.parquet was packed with another tokenizer"):
            opens(source, *tokens)


@pytest.mark.parametrize("trainer", ["Trainer", "SFTTrainer"])
def test_the_docs_examples_for_other_trainers_keep_the_documents_apart(model, packed, tmp_path, monkeypatch, trainer):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/outputs.md").read_text(), re.DOTALL)
    (code,) = [example for example in examples if f"= {trainer}(" in example]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    shutil.copytree(packed, "packed")
    tiny_model("llama", vocab_size=321, pad_token_id=None).save_pretrained("base")
    AutoTokenizer.from_pretrained(model).save_pretrained("base")
    names = {
        "name": "base",
        "options": {
            "use_cpu": True,
            "bf16": False,
            "max_steps": 1,
            "learning_rate": 0,
            "per_device_train_batch_size": 99,
        },
    }
    exec(code, names)
    packs = epoch_of(config_of({"name": str(model), "add_tokens": ["<a>"]}, packed))[0]
    with torch.no_grad():
        loss, targets = torch.tensor(list(summed_losses(AutoModelForCausalLM.from_pretrained("base"), packs))).sum(0)
    assert len(packs) < 99 and len(packs.lengths) > len(packs)
    assert names["trainer"].state.log_history[-1]["train_loss"] == pytest.approx((loss / targets).item(), abs=1e-4)
