"""`packing score`, held to plain transformers on separate documents."""

import json
import math
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig

import packing
from packing.api.score import score_with
from packing.core.errors import PackingError
from packing.engine.engine import Engine
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings
from packing.planner.forward_only import tune_forward_only
from packing.storage.location import Location
from packing.training.scoring.output import Output
from tests.bucket import serving
from tests.formats.chats import exchange, jsonl
from tests.pictures import chats, loaded, loss_of_each_row_alone, picture_config, processor_of
from tests.support import config_of, documents_of, epoch_of, sentences, write
from tests.training.ranks import LocalContext, Run, job_of, patch_rank, weights_of
from tests.training.scoring import assert_scored_as_alone, lines_of, score

COLUMNS = ["source", "file", "row", "segment", "input_ids", "labels", "log_probs", "log_prob", "target_tokens"]


@pytest.fixture(scope="module")
def plain(model):
    return AutoModelForCausalLM.from_pretrained(model)


@pytest.fixture(scope="module")
def mixture(model, tmp_path_factory):
    """Texts that are split, and scattered answers to shared prompts, under all that would repeat or move rows."""
    folder = tmp_path_factory.mktemp("mixture")
    texts = sentences(30, longest=90)
    texts[4] = None
    write(folder / "texts/a.parquet", group=7, text=texts[:20])
    write(folder / "texts/b.parquet", text=texts[20:])
    prompts = [f"{number} " + "the red cat sat on the mat " * 4 for number in range(6)] * 6
    random.Random(0).shuffle(prompts)
    rows = [{"prompt": prompt, "completion": f" {text}"} for prompt, text in zip(prompts, sentences(36, longest=4))]  # noqa: B905
    rows[9]["prompt"] = "a dog " * 90  # it keeps no target
    (folder / "answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config_of(
        model,
        {"path": str(folder / "texts"), "weight": 0},
        {"path": str(folder / "answers.jsonl"), "weight": 5, "max_epochs": 3, "as_chat": False},
        bad_rows="skip",
        overlong="auto",
        packing="wrap",
        holdout=0.3,
        block_bytes=1500,
        train={"epochs": 2, "max_steps": 1},
    )


@pytest.fixture(scope="module")
def scored(mixture, tmp_path_factory):
    out = tmp_path_factory.mktemp("scored") / "out"
    return out, score(mixture, out=out, top_k=3)


def assert_same_lines(folder, expected_folder):
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in expected_folder.iterdir())
    for line, expected in zip(lines_of(folder), lines_of(expected_folder), strict=True):
        assert [line[name] for name in COLUMNS[:6]] == [expected[name] for name in COLUMNS[:6]]
        assert line["log_probs"] == pytest.approx(expected["log_probs"], abs=2e-5)


def test_every_row_is_scored_once_in_order_or_accounted_for(scored, mixture, plain, tokenizer):
    out, result = scored
    lines = lines_of(out)
    assert list(lines[0]) == [*COLUMNS, "top_ids", "top_log_probs"]
    assert_scored_as_alone(lines, plain)
    assert [(line["source"], line["file"], line["row"]) for line in lines if line["segment"] == 0] == [
        *(("texts", "a.parquet", row) for row in range(20) if row != 4),
        *(("texts", "b.parquet", row) for row in range(10)),
        *(("answers", "answers.jsonl", row) for row in range(36) if row != 9),
    ]
    for row, text in enumerate(sentences(30, longest=90)[20:]):
        pieces = [line for line in lines if (line["file"], line["row"]) == ("b.parquet", row)]
        assert [piece["segment"] for piece in pieces] == list(range(len(pieces)))
        assert [token for piece in pieces for token in piece["input_ids"]] == [*tokenizer(text).input_ids, 0]
        assert all(len(piece["input_ids"]) == 64 for piece in pieces[:-1])
    assert max(line["segment"] for line in lines) > 0 and len(list(out.glob("*.parquet"))) > 3

    assert [result[name] for name in ("rows", "scored_rows", "skipped_rows", "dropped_rows")] == [66, 64, 1, 1]
    assert json.loads((out / "_manifest.json").read_text())["sources"] == result["sources"]
    assert "answers" in result._repr_html_()


@pytest.mark.parametrize("layout", [(), ("train.sharding=fsdp", "train.sequence_parallel=2")])
def test_the_output_does_not_depend_on_the_workers(scored, mixture, plain, tmp_path, layout):
    def require_no_training_state():
        log_probs = Engine.log_probs

        def checked(engine, work, **options):
            assert engine.sharing and not hasattr(engine, "optimizer")
            assert not any(weight.requires_grad or weight.grad is not None for weight in engine.packed.parameters())
            return log_probs(engine, work, **options)

        patch_rank(Engine, "log_probs", checked)

    score(mixture, *layout, out=tmp_path / "out", top_k=3, ranks=2, before=require_no_training_state)
    assert_same_lines(tmp_path / "out", scored[0])
    assert_scored_as_alone(lines_of(tmp_path / "out")[::9], plain)


def test_it_resumes_after_a_kill_and_refuses_another_config(scored, mixture, model, tmp_path):
    out = tmp_path / "out"

    def die_after_writing_a_block():
        write_block = Output._write

        def dying(output, block, segments):
            write_block(output, block, segments)
            if output.progress.has_begun:
                raise RuntimeError("killed")

        patch_rank(Output, "_write", dying)

    with pytest.raises(RuntimeError, match="killed"):
        score(mixture, out=out, top_k=3, before=die_after_writing_a_block)
    first_file = next(iter(sorted(out.glob("*.parquet"))))
    written_at = first_file.stat().st_mtime_ns
    with pytest.raises(PackingError, match="unfinished output of `packing score`"):
        epoch_of(config_of(model, out))

    other_model = AutoModelForCausalLM.from_pretrained(model)
    other_model.model.norm.weight.data += 1
    shutil.copytree(model, tmp_path / "other")
    other_model.save_pretrained(tmp_path / "other")
    with pytest.raises(PackingError, match=r"the model \(model.name\) differs; --top-k differs; data.seq_len was 64"):
        score(mixture, f"model.name={tmp_path / 'other'}", "data.seq_len=60", out=out)
    with pytest.raises(PackingError, match="is not empty"):
        score(mixture, out=tmp_path / "other")

    result = score(mixture, out=out, top_k=3)
    assert first_file.stat().st_mtime_ns == written_at
    assert_same_lines(out, scored[0])
    assert result["rows"] == 66 and result["loss"] == pytest.approx(scored[1]["loss"])
    assert score(mixture, out=out, top_k=3, before=lambda: 1 / 0) == result


def test_it_stops_when_asked_and_goes_on_in_object_storage(scored, mixture, tmp_path):
    def ask_for_a_stop():
        patch_rank(LocalContext, "wants_stop", lambda _: True)

    with serving() as bucket:
        stopped = score(mixture, out=bucket("scores"), top_k=3, before=ask_for_a_stop)
        assert stopped["rows"] < 66 and "_manifest.json" not in Location.of(bucket("scores")).children()
        assert score(mixture, out=bucket("scores"), top_k=3)["rows"] == 66
        remote = Location.of(bucket("scores"))
        for name in remote.children():
            (tmp_path / name).write_bytes((remote / name).read())
    assert_same_lines(tmp_path, scored[0])


@pytest.mark.parametrize(
    ("gigabytes", "seq_len", "sharding"),
    [(70, 2048, "ddp"), (22, 2048, "ddp"), (15, 2048, "fsdp"), (22, 65536, "fsdp")],
)
def test_a_model_is_sharded_only_if_its_weights_crowd_a_gpu(monkeypatch, gigabytes, seq_len, sharding):
    monkeypatch.setattr("packing.planner.forward_only.gpu_of_the_ranks", lambda _: (None, gigabytes * 1e9))
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    skeleton = Blueprint(LlamaConfig()).skeleton()  # 6.7 billion weights
    settings = tune_forward_only(skeleton, EngineSettings(seq_len=seq_len), torch.bfloat16, torch.device("cuda"))
    assert (settings.sharding, settings.forward_tokens) == (sharding, max(seq_len, 8192))


def test_the_folder_is_a_source_of_token_rows(scored, model):
    expected = [(line["input_ids"], line["labels"]) for line in lines_of(scored[0]) if line["target_tokens"]]
    assert documents_of(config_of(model, scored[0])) == expected


def test_without_a_folder_it_evaluates_on_data_eval(model, corpus, plain, tokenizer, tmp_path):
    texts = {"short": sentences(9, seed=7, longest=9), "accents": ["é€ the cat", "ü"]}
    sources = [{"name": name, "path": write(tmp_path / f"{name}.parquet", text=rows)} for name, rows in texts.items()]
    result = score(config_of(model, corpus, eval=sources))
    assert list(result["sources"]) == list(texts)
    for name, rows in texts.items():
        documents = [torch.tensor([[*tokenizer(text).input_ids, 0]]) for text in rows]
        nats = sum(plain(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
        targets = sum(ids.numel() - 1 for ids in documents)
        # A byte-level token has a character for each byte. The first is no target, and the EOS spells nothing.
        text_bytes = sum(len(token) for text in rows for token in tokenizer.tokenize(text)[1:])
        figures = result["sources"][name]
        assert figures["loss"] == pytest.approx(nats / targets, rel=1e-5)
        assert figures["perplexity"] == pytest.approx(math.exp(nats / targets), rel=1e-4)
        assert figures["bits_per_byte"] == pytest.approx(nats / math.log(2) / text_bytes, rel=1e-5)


def test_rows_with_images_are_scored_with_them(vlm, tmp_path):
    rows = chats(10)
    config = picture_config(vlm("Gemma 3"), tmp_path, rows)
    result = score(config, out=tmp_path / "out", ranks=2)
    assert [line["row"] for line in lines_of(tmp_path / "out")] == list(range(10))
    packs, _ = epoch_of(config)
    expected = loss_of_each_row_alone(loaded(vlm("Gemma 3")), processor_of(vlm("Gemma 3")), rows, packs)
    assert result["loss"] == pytest.approx(expected.item(), abs=1e-5)
    with pytest.raises(PackingError, match="but not the images"):
        epoch_of(config_of(vlm("Gemma 3"), tmp_path / "out"))


def test_the_model_may_be_a_run_a_checkpoint_or_an_adapter(model, tmp_path):
    texts = [f"{text} <new>" for text in sentences(24, longest=9)]
    config = config_of(model, write(tmp_path / "texts.parquet", text=texts), holdout=0.3)
    training = ("train.max_steps=2", "train.packs_per_step=1", "train.lr=0.02", "model.add_tokens=[<new>]")

    full = Run(config, tmp_path / "full", *training, "train.eval_every=1", "run.checkpoint_every=1")
    first_step = tmp_path / "full/checkpoints/step-00000001"
    assert score(config, f"model.name={first_step}")["loss"] == pytest.approx(full["eval_loss"][0], rel=1e-5)

    lora = Run(config, tmp_path / "lora", *training, "model.lora.rank=2", "model.quantize=nf4")
    assert score(config, f"model.name={lora.folder}")["loss"] == pytest.approx(lora["eval_loss"][-1], rel=1e-5)

    packing.export(lora.folder, out=tmp_path / "adapter", adapter=True)
    score(config, f"model.name={tmp_path / 'adapter'}", out=tmp_path / "out")
    base = AutoModelForCausalLM.from_pretrained(model)
    base.resize_token_embeddings(321, mean_resizing=False)
    lines = lines_of(tmp_path / "out")
    assert list(lines[0]) == COLUMNS and 320 in lines[0]["input_ids"]
    assert_scored_as_alone(lines, PeftModel.from_pretrained(base, tmp_path / "adapter"))


@pytest.mark.parametrize("as_adapter", [False, True])
def test_a_reward_model_gives_each_segment_the_reward_that_transformers_does(model, tokenizer, tmp_path, as_adapter):
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).eval()
    if as_adapter:
        classifier = get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    else:
        tokenizer.save_pretrained(tmp_path / "reward")
    classifier.save_pretrained(tmp_path / "reward")
    unrelated = {"chosen": sentences(9, seed=1, longest=5), "rejected": sentences(9, seed=2, longest=5)[::-1]}
    pairs = write(tmp_path / "pairs.parquet", **{side: texts[:4] for side, texts in unrelated.items()})
    answers = write(tmp_path / "answers.parquet", prompt=["a cat"], completions=[[" sat", " ran"]], rewards=[[1, 2]])
    config = config_of(tmp_path / "reward", pairs, {"path": answers, "as_chat": False})

    result = score(config, "train.sharding=fsdp", out=tmp_path / "out", ranks=2)
    lines = lines_of(tmp_path / "out")
    assert list(lines[0])[:8] == [*COLUMNS[:6], "reward", "target_tokens"]
    expected = [classifier(torch.tensor([line["input_ids"]])).logits.item() for line in lines]
    assert [line["reward"] for line in lines] == pytest.approx(expected, abs=1e-5)
    assert [line["given_reward"] for line in lines[8:]] == [1, 2]
    assert result["mean_reward"] == pytest.approx(sum(expected) / 10, abs=1e-5)
    assert result["reward_accuracy"] == sum(expected[first] > expected[first + 1] for first in range(0, 8, 2)) / 4
    with pytest.raises(PackingError, match="--top-k needs a model that predicts tokens"):
        score(config, out=tmp_path / "top", top_k=2)


@pytest.fixture(scope="module")
def pairs(model, tmp_path_factory):
    """A config for DPO on weighted pairs, and the folder of their scores, made with no objective named."""
    folder = tmp_path_factory.mktemp("pairs")
    source = write(
        folder / "pairs.parquet",
        prompt=[[{"role": "user", "content": text}] for text in sentences(12, longest=5)],
        chosen=sentences(12, seed=1, longest=5),
        rejected=sentences(12, seed=2, longest=5),
        weight=[1.0, 2.0] * 6,
        margin=list(range(12)),
    )
    config = config_of(model, source, chat_template="alpaca", seq_len=128, shuffle=False)
    score(config, out=folder / "scores")
    config["train"] = {"objective": "dpo", "packs_per_step": 100, "epochs": 2, "lr": 1e-3, "warmup": 0}
    return config, folder / "scores"


def test_dpo_takes_its_reference_from_the_scores_and_holds_no_second_model(pairs, plain, tmp_path, forked_planner):
    config, scores = pairs
    lines = lines_of(scores)
    assert [(line["row"], line["segment"]) for line in lines] == [(row, side) for row in range(12) for side in (0, 1)]
    assert all(line["margin"] == line["row"] for line in lines)
    assert_scored_as_alone(lines, plain)

    def forbid_reference_passes():
        patch_rank(Engine, "log_probs", lambda *_, **__: pytest.fail("a reference pass"))

    held = Run(config, tmp_path / "held")
    from_scores = (f"data.sources=[{scores}]", "data.shuffle=true")
    stored = Run(config, tmp_path / "stored", *from_scores, ranks=2, before=forbid_reference_passes)
    assert held["loss"][0] == pytest.approx(math.log(2)) and held["loss"][1] < 0.69
    assert stored["loss"] == pytest.approx(held["loss"], abs=1e-5)
    assert stored["grad_norm"] == pytest.approx(held["grad_norm"], rel=1e-4)
    assert not any(name.startswith("reference/") for name in weights_of(stored.folder))

    light = ("train.compile=false", "train.activation_checkpointing=false", "train.packs_per_step=1")
    with_copy = packing.plan(config, *light)["peak_memory_bytes"]
    without_copy = packing.plan(config, *light, *from_scores)["peak_memory_bytes"]
    assert with_copy - without_copy >= 4 * plain.num_parameters()


def test_kto_takes_its_labels_and_its_reference_from_the_scores(model, tmp_path):
    rows = {"prompt": sentences(8, longest=4), "completion": [" the cat" + " sat" * row for row in range(8)]}
    labels = [True, False, True, True] * 2  # most are good and alike, so the KL comes to be above 0
    rows["completion"][2] *= 30  # so it is cut, also after the next row's prompt
    config = config_of(model, write(tmp_path / "rows.parquet", **rows, label=labels), overlong="truncate")
    score(config, out=tmp_path / "scores")
    lines = lines_of(tmp_path / "scores")
    assert [line["label"] for line in lines] == labels

    # With all rows in every step, both exchange the answers alike.
    kto = ("train.objective=kto", "train.undesirable_weight=0.1", "train.epochs=3", "train.lr=1e-3", "train.warmup=0")
    held = Run(config, tmp_path / "held", *kto)
    stored = Run(config, tmp_path / "stored", *kto, f"data.sources=[{tmp_path / 'scores'}]")
    assert held["kl"][-1] > 0.01
    for key in ("loss", "grad_norm", "kl"):
        assert stored[key] == pytest.approx(held[key], rel=1e-4, abs=1e-4), key

    lines[1]["mismatched_ids"][0] += 1
    lines[3]["mismatched_log_probs"].pop()
    for first, message in [(1, "its scores are of other tokens"), (3, "it has no whole mismatched answer")]:
        pq.write_table(pa.Table.from_pylist(lines[first:]), tmp_path / "edited.parquet")
        with pytest.raises(PackingError, match=f"row 0: {message}"):
            epoch_of(config_of(model, tmp_path / "edited.parquet", train={"objective": "kto"}))


@pytest.mark.parametrize("labels", [["cats", "dogs"], [1, 3], [1, None]])
def test_a_label_that_is_no_verdict_is_ignored_as_in_fine_tuning(model, tmp_path, labels):
    source = write(tmp_path / "rows.parquet", prompt=["a cat", "a dog"], completion=[" sat", " ran"], label=labels)
    config = config_of(model, source)
    assert score(config)["target_tokens"] == epoch_of(config)[1].target_tokens


def test_a_source_that_names_one_side_of_its_pairs_is_scored_without_the_other(model, tmp_path):
    pairs = jsonl(tmp_path / "pairs.jsonl", [{"chosen": exchange("Hi", "Hello"), "rejected": exchange("Hi", "No")}])
    source = {"path": str(pairs), "columns": {"messages": "chosen"}}
    assert score(config_of(model, source, seq_len=160, chat_template="alpaca"))["segments"] == 1


def test_a_large_top_k_makes_smaller_steps_or_is_refused(mixture, tmp_path, monkeypatch):
    def look_at(job):
        assert job.for_workers(4).config.train.packs_per_step == 4 * 2
        raise KeyboardInterrupt

    monkeypatch.setattr("packing.training.job.scoring._TOP_ENTRIES_PER_RANK", 2 * 64 * 100)
    monkeypatch.setattr("packing.training.job.scoring._MOST_TOP_ENTRIES_PER_PACK", 64 * 100)
    config = packing.load_config(mixture)
    with pytest.raises(KeyboardInterrupt):
        score_with(look_at, config, Location.of(tmp_path), top_k=100, on_one_machine=True)
    with pytest.raises(PackingError, match="it can be up to 100"):
        score(mixture, out=tmp_path, top_k=101)


def test_a_slice_or_a_holdout_of_the_scores_keeps_pairs_whole(pairs):
    config, scores = pairs
    source = {"path": str(scores), "split": "train[2:9]"}
    packs, counts = epoch_of(config | {"data": config["data"] | {"sources": [source], "holdout": 0.3}})
    assert 0 < counts.rows < 7 and packs.num_examples == counts.rows and len(packs.lengths) == 2 * counts.rows
    assert set(packs.origins["row"].tolist()) < set(range(4, 18, 2))


def edit_an_id(lines):
    lines[5]["input_ids"][3] += 1


def unmask_a_prompt(lines):
    lines[4]["labels"][1] = lines[4]["input_ids"][1]


def drop_a_side(lines):
    del lines[5]


@pytest.mark.parametrize(
    ("edit", "override", "message"),
    [
        (edit_an_id, "data.seed=0", "row 4: its scores are of other tokens"),
        (unmask_a_prompt, "data.seed=0", "row 4: its scores are of other tokens"),
        (drop_a_side, "data.seed=0", "row 4: its scores are of other tokens"),
        (len, "data.chat_template=null", "row 0: its scores are of other tokens"),
        (len, "model.add_tokens=[cat]", "row 0: its scores are of other tokens"),
        (
            len,
            "data.seq_len=16",
            r"row 0: \d+ tokens do not fit data.seq_len=16. Raise data.seq_len, or run `packing score` at this length. "
            "The row's scores are of all",
        ),
        (len, "train.objective=sft", "holds scored rows of the format"),
    ],
)
def test_scores_of_other_tokens_are_refused(pairs, tmp_path, edit, override, message):
    config, scores = pairs
    lines = lines_of(scores)
    edit(lines)
    pq.write_table(pa.Table.from_pylist(lines), tmp_path / "edited.parquet")
    with pytest.raises(PackingError, match=message):
        job_of(config, f"data.sources=[{tmp_path / 'edited.parquet'}]", f"run.dir={tmp_path / 'run'}", override)


def test_scored_and_unscored_pairs_are_not_mixed(pairs, tmp_path):
    config, scores = pairs
    (unscored,) = config["data"]["sources"]
    with pytest.raises(PackingError, match=r"rows of \S+pairs.parquet have none"):
        job_of(config, f"data.sources=[{scores}]", f"data.eval=[{unscored}]", f"run.dir={tmp_path}")
