"""Reward models, against TRL and against transformers' own `...ForSequenceClassification`."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import packing
from packing.checkpoint import folders as checkpoints
from packing.core.errors import PackingError
from packing.core.tokens import Packs
from packing.exporting.model_card import make_model_card
from packing.formats.rows.reward_pairs import MARGIN
from packing.model.heads.score import scored_tokens
from packing.objectives.reward import Reward
from packing.stream.batching.steps import RankStep
from packing.stream.pack.output import packs_table
from packing.tokenization.pad_token import choose_pad_token
from tests.engine.steps import engine_of
from tests.formats.chats import exchange, jsonl
from tests.model.tiny import gradient, tiny_model
from tests.support import config_of, documents_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run, job_of, weights_of

pytestmark = pytest.mark.slow

CENTRING = 0.05
REWARD = {"objective": "reward"}


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    rows = [
        {"prompt": prompt, "chosen": " the cat" + " sat" * (row % 3), "rejected": " a dog", "margin": row % 4 / 4}
        for row, prompt in enumerate(sentences(200, longest=8))
    ]
    train = {"packs_per_step": 3, "max_steps": 3, "lr": 3e-3, "eval_steps": 1, "warmup": 0}
    source = jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
    return config_of(model, source, holdout=0.1, train=REWARD | train | {"center_rewards_coefficient": CENTRING})


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("single"), "run.checkpoint_every=2")


@pytest.fixture(scope="module")
def third_step(config):
    return list(steps_of(spec_of(config), packs_per_step=3))[2].packs


@pytest.fixture(scope="module")
def after_two_steps(single, tmp_path_factory):
    return export_second_step(single, tmp_path_factory.mktemp("reward") / "model")


def export_second_step(run, out, **options):
    return packing.export(run.folder / "checkpoints/step-00000002", out=out, **options)


def scores_alone(classifier, packs):
    return torch.cat([classifier(torch.tensor([ids])).logits[0] for _, ids, _ in segments_of(packs)])


def plain_loss(classifier, packs):
    chosen, rejected = scores_alone(classifier, packs).view(-1, 2).T
    margins = torch.tensor(packs.columns[MARGIN])
    return (-F.logsigmoid(chosen - rejected - margins) + CENTRING * (chosen + rejected) ** 2).mean()


def test_it_has_the_loss_and_gradient_of_trl(alone, single, third_step, after_two_steps, tmp_path):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    classifier = AutoModelForSequenceClassification.from_pretrained(after_two_steps)
    options = RewardConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], center_rewards_coefficient=CENTRING)
    ids = [ids for _, ids, _ in segments_of(third_step)]
    pairs = [
        {"chosen_ids": chosen, "rejected_ids": rejected, "margin": margin}
        for chosen, rejected, margin in zip(ids[::2], ids[1::2], third_step.columns[MARGIN].tolist(), strict=True)
    ]
    assert len({pair["margin"] for pair in pairs}) > 1
    trainer = RewardTrainer(classifier, options, train_dataset=Dataset.from_list(pairs))
    loss = trainer.compute_loss(classifier.train(), trainer.data_collator(pairs))
    loss.backward()

    objective = Reward(CENTRING)
    engine = engine_of(classifier.config, objective=objective, share_prefixes=True)
    engine.model.load_state_dict(classifier.state_dict())
    result = engine.forward_backward(RankStep.made_up([third_step.slice(0, 1), third_step.slice(1, 3)]), objective)
    assert result.computed_tokens < len(third_step.ids)
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (gradient(engine.packed) - gradient(classifier)).norm() < 1e-4 * gradient(classifier).norm()
    assert single["loss"][2] == pytest.approx(loss.item(), abs=1e-5)
    assert not engine.checked.prepared.isolation.unused_parameters


def test_the_export_scores_a_batch_as_the_run_did_and_has_no_output_layer(single, third_step, after_two_steps):
    classifier = AutoModelForSequenceClassification.from_pretrained(after_two_steps)
    tokenizer = AutoTokenizer.from_pretrained(after_two_steps)
    texts = [tokenizer.decode(ids) for _, ids, _ in segments_of(third_step)]
    chosen, rejected = classifier(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).T
    assert single["reward_chosen"][2] == pytest.approx(chosen.mean().item(), abs=1e-5)
    assert single["reward_rejected"][2] == pytest.approx(rejected.mean().item(), abs=1e-5)
    assert single["eval_reward_accuracy"] == pytest.approx([1])
    assert "eval_perplexity" not in single
    assert load_file(f"{after_two_steps}/model.safetensors").keys() == classifier.state_dict().keys()
    assert not [name for name in weights_of(single.folder) if "lm_head" in name]


def test_other_layouts_start_from_the_same_head_and_resume_each_other(config, single, tmp_path):
    Run(config, tmp_path, "train.sharding=fsdp", "train.sequence_parallel=2", ranks=2, stop_at=1)
    run = Run(config, tmp_path, "train.share_prefixes=false", ranks=2)
    for key in ("loss", "grad_norm", "reward_margin", "eval_loss"):
        assert run[key] == pytest.approx(single[key], rel=1e-4), key


def test_an_adapter_and_its_merge_give_the_runs_scores_and_a_new_run_goes_on_from_it(config, third_step, tmp_path):
    import peft

    run = Run(config, tmp_path / "run", "model.lora.rank=2", "run.checkpoint_every=2")
    adapter = export_second_step(run, tmp_path / "adapter", adapter=True)
    merged = export_second_step(run, tmp_path / "merged")
    for classifier in (
        AutoModelForSequenceClassification.from_pretrained(merged),
        AutoModelForSequenceClassification.from_pretrained(adapter, num_labels=1),
        peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1),
    ):
        assert plain_loss(classifier, third_step).item() == pytest.approx(run["loss"][2], abs=1e-5)
    card = make_model_card(checkpoints.named(str(run.folder), "").record, "a/b", adapter=True, takes_images=False)
    assert "pipeline_tag: text-classification" in card

    first_step = next(steps_of(spec_of(config), packs_per_step=3)).packs
    again = Run(config, tmp_path / "again", f"model.lora.init_from={adapter}", "train.max_steps=1")
    assert again["loss"] == pytest.approx([plain_loss(classifier, first_step).item()], abs=1e-5)


def test_a_reward_model_keeps_its_head_and_its_pad_token(config, after_two_steps, tmp_path):
    """Its pad token is the EOS, so it is read before each text's last token."""
    base = shutil.copytree(after_two_steps, tmp_path / "base")
    AutoConfig.from_pretrained(base, pad_token_id=0).save_pretrained(base)
    run = Run(config, tmp_path / "run", f"model.name={base}", "train.max_steps=1")
    first_step = next(steps_of(spec_of(config), packs_per_step=3)).packs
    expected = plain_loss(AutoModelForSequenceClassification.from_pretrained(base), first_step)
    assert run["loss"] == pytest.approx([expected.item()], abs=1e-5)


def test_qlora_on_a_base_that_is_stored_without_a_prefix(config, model, third_step, tmp_path):
    tiny_model("gpt2", vocab_size=320, pad_token_id=None).transformer.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "base")
    qlora = (f"model.name={tmp_path / 'base'}", "model.lora.rank=2", "model.quantize=nf4", "run.checkpoint_every=2")
    run = Run(config, tmp_path / "run", *qlora)
    classifier = AutoModelForSequenceClassification.from_pretrained(export_second_step(run, tmp_path / "merged"))
    assert plain_loss(classifier, third_step).item() == pytest.approx(run["loss"][2], abs=1e-4)


def test_a_score_is_read_at_the_last_token_that_is_not_the_pad_token():
    ids = np.array([5, 0, 6, 7, 0, 0, 0, 0, 8], np.int32)
    packs = Packs.of(ids, ids, np.array([3, 3, 2, 1]))
    assert scored_tokens(packs, pad_token=0).tolist() == [2, 3, 6, 8]
    assert scored_tokens(packs, pad_token=None).tolist() == [2, 5, 7, 8]


@pytest.mark.parametrize(
    ("in_config", "tokens", "expected"),
    [
        (0, {}, "</s>"),  # an adapter will be read by this config
        (None, {}, "<s>"),  # the tokenizer's is the EOS
        (7, {"pad_token": "<pad>"}, "<pad>"),  # 7 is an ordinary token
        (None, {"pad_token": None, "extra_special_tokens": ["<|right_pad|>"]}, "<|right_pad|>"),
        (None, {"pad_token": None, "bos_token": "</s>"}, "</s>"),
    ],
)
def test_the_pad_token_is_the_configs_or_else_one_that_ends_no_text(model, in_config, tokens, expected):
    tokenizer = AutoTokenizer.from_pretrained(model, **tokens)
    config = AutoConfig.from_pretrained(model, pad_token_id=in_config, vocab_size=400)
    assert tokenizer.convert_ids_to_tokens(choose_pad_token(config, tokenizer)) == expected


def test_every_kind_of_pair_is_the_whole_rendered_chat_with_its_margin(smollm, tmp_path):
    chosen = exchange("Hi", "Hello")
    rejected = exchange("Hi", "Go away")
    files = [
        [{"prompt": chosen[:1], "chosen": "Hello", "rejected": "Go away", "margin": "1.5"}],
        [{"messages": chosen, "rejected_response": "Go away", "margin": 2}],
        [{"chosen": chosen, "rejected": exchange("Another question", "No")}],
    ]
    sources = [jsonl(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(files)]
    config = config_of(smollm, *sources, seq_len=128, train=REWARD)
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    chats = [chosen, rejected, chosen, rejected, chosen, files[2][0]["rejected"]]
    assert [ids for ids, _ in documents_of(config)] == [tokenizer.apply_chat_template(chat).input_ids for chat in chats]
    assert sorted(epoch_of(config)[0].columns[MARGIN]) == [0, 1.5, 2]


@pytest.mark.parametrize("packed_for", ["reward", "dpo"])
def test_packed_pairs_are_read_back(config, model, tmp_path, packed_for):
    config = config | {"train": {"objective": packed_for}}
    packs, _ = epoch_of(config)
    pq.write_table(packs_table(packs, spec_of(config).sources), tmp_path / "a.parquet")
    read_back, _ = epoch_of(config_of(model, tmp_path / "a.parquet", shuffle=False, train=REWARD))
    assert read_back.digest() == packs.digest()


def test_what_cannot_be_a_reward_run_is_refused_at_the_start(config, model, single, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    settings = json.loads((base / "config.json").read_text())
    for changes, message in [
        ({"model_type": "cohere"}, "no ...ForSequenceClassification class for its family, cohere"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "a classifier with 2 labels"),
    ]:
        (base / "config.json").write_text(json.dumps(settings | changes))
        with pytest.raises(PackingError, match=message):
            job_of(config, f"model.name={base}")
    with pytest.raises(PackingError, match="token_accuracy"):
        job_of(config, "train.token_accuracy=true")
    as_dpo = ("train.objective=dpo", "train.center_rewards_coefficient=0", "train.max_steps=9")
    with pytest.raises(PackingError, match="only one of the two trains a reward model"):
        job_of(config, *as_dpo, f"run.dir={tmp_path / 'branch'}", f"run.branch_from={single.folder}")
    bad_margin = jsonl(tmp_path / "a.jsonl", [{"chosen": "a b", "rejected": "c d", "margin": "wide"}])
    with pytest.raises(PackingError, match="'margin' is not a finite number"):
        epoch_of(config_of(model, bad_margin, train=REWARD))


def test_verify_passes_and_plan_counts_no_vocabulary(config, forked_planner, monkeypatch):
    monkeypatch.setattr("packing.training.verification.passes._MOST_TIMINGS", 1)
    assert not packing.verify(config)["failures"]
    reward = packing.plan(config, "train.compile=false")
    simpo = packing.plan(config, "train.compile=false", "train.objective=simpo", "train.center_rewards_coefficient=0")
    assert reward["counts"]["flops"] < simpo["counts"]["flops"]
    assert reward["peak_memory_bytes"] < simpo["peak_memory_bytes"]
