"""KTO, against TRL, and its rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from packing.core.columns import GROUP_KEYS
from packing.core.errors import PackingError
from packing.core.mismatched import after_prompts, exchange_answers
from packing.core.tokens import IGNORE, Packs
from packing.formats.rows.answer_list import LABEL
from packing.objectives.kto import Kto
from packing.stream.batching.steps import RankStep
from packing.stream.pack.output import packs_table, split_into_rows
from tests.formats.chats import exchange, jsonl
from tests.objectives.test_preference import engine_like, gradient_error
from tests.support import config_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.scoring import lines_of, score

pytestmark = pytest.mark.slow

KTO = {"objective": "kto"}
OPTIONS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    """Most answers are good and alike, so the mismatched ones gain too, and the KL estimate is above 0."""
    rows = [
        {"prompt": prompt, "completion": " the cat" + " sat" * (row % 3) if row % 4 else " a dog", "label": row % 4 > 0}
        for row, prompt in enumerate(sentences(200, longest=8))
    ]
    train = {"packs_per_step": 3, "max_steps": 3, "lr": 1e-3, "eval_steps": 1, "warmup": 0}
    source = jsonl(tmp_path_factory.mktemp("kto") / "rows.jsonl", rows)
    return config_of(model, source, holdout=0.1, train=KTO | OPTIONS | train)


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("single"), "run.checkpoint_every=2")


@pytest.fixture(scope="module")
def third_step(config):
    return list(steps_of(spec_of(config), packs_per_step=3))[2].packs


@pytest.fixture
def models(single, model, tmp_path):
    """The policy before step 3, and the reference."""
    policy = packing.export(single.folder / "checkpoints/step-00000002", out=tmp_path / "policy")
    return AutoModelForCausalLM.from_pretrained(policy), AutoModelForCausalLM.from_pretrained(model)


def test_it_has_the_loss_and_gradient_of_trl(alone, single, third_step, models, tokenizer, tmp_path):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    policy, reference = models
    rows = []
    for (_, ids, labels), label in sorted(
        zip(segments_of(third_step), third_step.columns[LABEL].tolist(), strict=True)
    ):
        prompt = labels.count(IGNORE)
        rows.append(
            {"prompt": tokenizer.decode(ids[:prompt]), "completion": tokenizer.decode(ids[prompt:]), "label": label}
        )
    options = KTOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], per_device_train_batch_size=len(rows), **OPTIONS
    )
    dataset = Dataset.from_list(rows)  # TRL keeps the order of an evaluation set, and chooses its mismatched answers
    trainer = KTOTrainer(policy, reference, options, train_dataset=dataset, eval_dataset=dataset)
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.eval_dataset)))
    loss.backward()
    logged = trainer._metrics["train"]

    objective = Kto(**OPTIONS)
    engine = engine_like(policy, reference, objective, share_prefixes=True)
    result = engine.forward_backward(RankStep.made_up([third_step.slice(0, 1), third_step.slice(1, 3)]), objective)
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    assert gradient_error(engine, policy) < 1e-4
    assert single["loss"][2] == pytest.approx(loss.item(), abs=1e-5)
    assert logged["kl"][0] > 0.1
    for ours, theirs in {"kl": "kl", "reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}.items():
        assert single[ours][2] == pytest.approx(logged[theirs][0], abs=1e-4)


def test_other_layouts_have_the_same_kl_and_resume_each_other(config, single, tmp_path):
    Run(config, tmp_path, "train.sequence_parallel=2", "train.forward_tokens=128", ranks=2, stop_at=2)
    run = Run(config, tmp_path, "train.sharding=fsdp", "train.share_prefixes=true", ranks=2)
    for key in ("loss", "grad_norm", "kl", "reward_margin", "eval_loss", "eval_kl", "eval_reward_chosen"):
        assert run[key] == pytest.approx(single[key], rel=1e-4, abs=1e-5), key


def test_scored_rows_give_the_loss_of_trl_with_its_precomputed_reference(config, model, models, tmp_path):
    """The run's one step has half of the rows, whose mismatched answers are those of the whole file."""
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    policy, reference = models
    (source,) = config["data"]["sources"]
    rows = list({row["prompt"]: row for row in map(json.loads, Path(source).read_text().splitlines())}.values())[:12]
    small = config_of(model, jsonl(tmp_path / "rows.jsonl", rows), train=KTO | OPTIONS)
    score(small, "train.sharding=fsdp", "train.share_prefixes=true", out=tmp_path / "scores", ranks=2)
    first_half = {"path": str(tmp_path / "scores"), "split": "train[:6]"}
    run = Run(config_of(tmp_path / "policy", first_half, train=KTO | OPTIONS), tmp_path / "run", ranks=2)

    options = KTOConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        report_to=[],
        per_device_train_batch_size=len(rows),
        precompute_ref_log_probs=True,
        **OPTIONS,
    )
    dataset = Dataset.from_list(rows)
    trainer = KTOTrainer(policy, reference, options, train_dataset=dataset, eval_dataset=dataset)
    expected = list(trainer.eval_dataset)
    for line, row in zip(lines_of(tmp_path / "scores"), expected, strict=True):
        assert line["mismatched_ids"] == row["KL_completion_ids"]
        assert sum(line["mismatched_log_probs"]) == pytest.approx(row["ref_KL_logps"], abs=1e-4)
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(expected[:6]))
    assert run["kl"] == pytest.approx(trainer._metrics["train"]["kl"], abs=1e-4) and run["kl"][0] > 0.1
    assert run["loss"] == pytest.approx([loss.item()], abs=1e-5)


def test_a_prompt_gets_another_prompts_answer_within_seq_len():
    examples = [([1, 1, 1], [10]), ([1, 1, 1], [11]), ([2], [20, 20, 20]), ([2], [21])]
    packs = Packs.of(
        ids=np.concatenate([prompt + answer for prompt, answer in examples]),
        labels=np.concatenate([[IGNORE] * len(prompt) + answer for prompt, answer in examples]),
        lengths=np.array([len(prompt + answer) for prompt, answer in examples]),
    )
    packs.origins["row"] = np.arange(4)
    mismatched = [ids for _, ids, _ in segments_of(after_prompts([packs], exchange_answers([packs]), seq_len=5))]
    assert mismatched == [[1, 1, 1, 21], [1, 1, 1, 20, 20], [2, 10], [2, 11]]


def test_every_kind_of_row_gives_the_same_labelled_answers(smollm, tmp_path):
    earlier = exchange("Hi", "Hello")
    prompt = [*earlier, {"role": "user", "content": "2 + 2?"}]
    answers = [("4", True), ("5", False)]
    chats = {text: [*prompt, {"role": "assistant", "content": text}] for text, _ in answers}
    files = [
        [{"prompt": prompt, "completion": text, "label": label} for text, label in answers],
        [{"prompt": prompt, "completion": chats[text][-1:], "label": str(label).upper()} for text, label in answers],
        [{"messages": chats[text], "label": int(label)} for text, label in answers],
        [{"messages": chats[text], "kto_tag": label} for text, label in answers],
        [
            {"instruction": "2 + 2?", "history": [["Hi", "Hello"]], "output": text, "kto_tag": tag}
            for text, tag in answers
        ],
        [{"prompt": prompt, "completions": ["4", "5"], "labels": [True, False]}],
        [{"prompt": prompt, "chosen": "4", "rejected": "5"}],
        [{"messages": chats["4"], "rejected_response": "5"}],
    ]
    sources = [jsonl(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(files)]
    packs, _ = epoch_of(config_of(smollm, *sources, seq_len=256, train=KTO))
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    read = sorted(
        (tokenizer.decode(ids), tokenizer.decode([token for token in labels if token != IGNORE]), label)
        for (_, ids, labels), label in zip(segments_of(packs), packs.columns[LABEL].tolist(), strict=True)
    )
    rendered = [
        (tokenizer.apply_chat_template(chats[text], tokenize=False), f"{text}<|im_end|>", label)
        for text, label in answers
    ]
    assert read == sorted(rendered * len(files))


def test_rows_of_a_csv_file_are_grouped_by_their_prompt_and_read_back_once_packed(model, tmp_path):
    lines = [
        f"{prompt}: ,{answer}" for prompt in sentences(40, longest=20) for answer in ("cat,1.0", "dog,No", "sky,0")
    ]
    (tmp_path / "a.csv").write_text("\n".join(["prompt,completion,label", *lines]))
    config = config_of(model, tmp_path / "a.csv", train=KTO)
    packs, _ = epoch_of(config)
    assert packs.columns[LABEL].sum() == len(set(packs.columns[GROUP_KEYS])) == 40
    spec = spec_of(config)
    pq.write_table(packs_table(split_into_rows(packs, spec), spec.sources), tmp_path / "a.parquet")
    read_back, _ = epoch_of(config_of(model, tmp_path / "a.parquet", shuffle=False, train=KTO))

    def labelled(packs):
        return sorted(zip((ids for _, ids, _ in segments_of(packs)), packs.columns[LABEL].tolist(), strict=True))

    assert labelled(read_back) == labelled(packs)


@pytest.mark.parametrize(
    ("label", "message"),
    [({"label": -1}, "'label' is neither true nor false"), ({}, r"lacks .* prompt \+ completion \+ label")],
)
def test_a_row_without_a_usable_label_is_refused(model, tmp_path, label, message):
    source = jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": " b", **label}])
    with pytest.raises(PackingError, match=message):
        epoch_of(config_of(model, source, train=KTO))
