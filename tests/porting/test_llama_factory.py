"""Converting LLaMA-Factory's configs."""

from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, TrainingArguments, get_scheduler

import packing
from packing import PackingError
from packing.model.structure import match_parameters
from packing.stream.cursor import Cursor
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.schedule import Schedule
from tests.porting.ports import LLAMA_FACTORY, ported, save_json, supervised, value_of
from tests.support import documents_of


def with_rows(model, rows, info=None, **keys):
    """Make a config whose one dataset has these rows, and this entry in dataset_info.json."""
    save_json("data/rows.json", rows)
    save_json("data/dataset_info.json", {"rows": {"file_name": "rows.json", **(info or {})}})
    return {"model_name_or_path": str(model), "dataset": "rows", **keys}


def test_the_defaults_are_those_of_transformers_and_of_llama_factory():
    config = ported(LLAMA_FACTORY).config
    train = config.train
    theirs = TrainingArguments  # a dataclass, whose attributes are the defaults
    assert (train.lr, train.schedule, train.warmup) == (theirs.learning_rate, theirs.lr_scheduler_type, 0)
    assert (train.weight_decay, train.max_grad_norm) == (theirs.weight_decay, theirs.max_grad_norm)
    assert (*train.betas, train.eps) == (theirs.adam_beta1, theirs.adam_beta2, theirs.adam_epsilon)
    assert (train.epochs, train.packs_per_step) == (theirs.num_train_epochs, theirs.per_device_train_batch_size)
    assert config.data.seed == theirs.seed
    assert (config.model.lora.rank, config.model.lora.alpha) == (8, 16)
    assert (config.data.seq_len, config.data.packing, config.data.overlong) == (2048, "none", "truncate")


@pytest.mark.parametrize(
    ("name", "options"),
    [("cosine", {}), ("linear", {}), ("constant_with_warmup", {}), ("cosine_with_min_lr", {"min_lr": 2e-5})],
)
def test_after_the_warm_up_each_step_has_the_rate_that_transformers_gives_it(name, options):
    given = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "learning_rate": 1e-4, "warmup_steps": 4}
    schedule = Schedule(ported(LLAMA_FACTORY | given).config.train, steps=20, warmup=4)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1e-4)
    theirs = get_scheduler(name, optimizer, 4, 20, scheduler_specific_kwargs=options)
    for step in range(4, 20):
        assert schedule.rate(Cursor(step=step)) == pytest.approx(1e-4 * theirs.lr_lambdas[0](step))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"lora_rank": 4, "lora_target": "q_proj, v_proj"},
            {"model.lora.alpha": 8, "model.lora.targets": ["q_proj", "v_proj"]},
        ),
        ({"quantization_bit": 4}, {"model.quantize": "nf4"}),
        (
            {"adapter_name_or_path": "saves/sft", "lora_rank": 4},
            {"model.lora.init_from": "saves/sft", "model.lora.alpha": None},
        ),
        ({"finetuning_type": "full", "bf16": True}, {"model.lora": None, "model.dtype": "bfloat16"}),
        ({"stage": "pt"}, {"data.packing": "wrap", "data.overlong": "split"}),
        ({"stage": "pt", "template": "qwen"}, {"model.eos_token": "<|im_end|>", "data.system_prompt": None}),
        ({"neat_packing": True}, {"data.packing": "auto"}),
        ({"stage": "dpo", "pref_ftx": 0.5}, {"train.objective": "dpo", "train.beta": 0.1, "train.sft_weight": 0.5}),
        ({"stage": "dpo", "pref_loss": "simpo"}, {"train.objective": "simpo", "train.sft_weight": 0}),
        ({"stage": "kto", "kto_chosen_weight": 2}, {"train.desirable_weight": 2}),
        (
            {"stage": "dpo", "dpo_beta": 0.3, "dpo_loss": "ipo", "dpo_ftx": 1},
            {"train.objective": "ipo", "train.beta": 0.3, "train.sft_weight": 1},
        ),
        ({"stage": "orpo", "orpo_beta": 0.2}, {"train.objective": "orpo", "train.beta": 0.2}),
        ({"sft_packing": True}, {"data.packing": "auto"}),
        ({"lr_scheduler_type": "warmup_stable_decay", "warmup_ratio": 0.1}, {"train.decay": 0.6}),
        ({"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 10, "max_steps": 110}, {"train.decay": 67}),
        ({}, {"data.sources.0.ignore_columns": ["system", "tools", "history", "images", "weight"]}),
        ({"dataset": "mine.json", "dataset_dir": "/d"}, {"data.sources.0.path": "/d/mine.json"}),
        ({"stage": "rm"}, {"train.objective": "reward"}),
        ({"mask_history": True}, {"data.targets": "last_turn"}),
        ({"warmup_ratio": 0.1, "warmup_steps": 0}, {"train.warmup": 0.1}),
        ({"max_steps": -1, "num_train_epochs": 1.5}, {"train.max_steps": None, "train.epochs": 1.5}),
        ({"val_size": 0.1, "eval_strategy": "steps", "eval_steps": 5}, {"data.holdout": 0.1, "train.eval_every": 5}),
        (
            {"val_size": 10, "max_samples": 90},
            {"data.sources.0.split": "train[10:90]", "data.eval.0.split": "train[:10]"},
        ),
        ({"report_to": "none"}, {"run.trackers": []}),
        ({"template": "qwen", "default_system": ""}, {"data.system_prompt": None}),
        ({"template": "qwen3", "enable_thinking": False}, {"data.chat_template": None, "data.reasoning": "drop"}),
        (
            {"dataset": "a/b,c/d", "mix_strategy": "interleave_under", "interleave_probs": "0.25, 0.75"},
            {"data.sources.1.path": "hf://datasets/c/d", "data.sources.1.weight": 0.75},
        ),
    ],
)
def test_a_setting_gets_its_counterpart(given, expected):
    config = ported(LLAMA_FACTORY | given).config
    assert {key: value_of(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    "given",
    [
        {"quantization_bit": 8},
        {"use_galore": True},
        {"finetuning_type": "freeze"},  # of a model whose layers cannot be counted
        {"adapter_name_or_path": "first,second"},
        {"ignore_pad_token_for_loss": False},
        {"pref_loss": "hinge", "stage": "dpo"},
        {"template": "deepseek3"},
        {"rope_scaling": "yarn"},
    ],
)
def test_a_key_that_changes_the_run_and_has_no_counterpart_is_not_carried(given):
    assert ported(LLAMA_FACTORY | given).fates[next(iter(given))] == "NOT_CARRIED"


def test_the_options_of_another_stage_are_not_listed_as_lost():
    unused = {"pref_beta": 0.1, "pref_loss": "sigmoid", "simpo_gamma": 0.5, "freeze_trainable_layers": 2}
    assert "NOT_CARRIED" not in ported(LLAMA_FACTORY | unused).fates.values()


def test_pairs_of_strings_are_always_written_in_the_template(model):
    info = {"ranking": True, "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}}
    assert ported(with_rows(model, [], info, stage="dpo")).config.data.sources[0].as_chat is True


def test_ppo_is_refused():
    with pytest.raises(PackingError, match="stage is ppo, which has no counterpart"):
        ported(LLAMA_FACTORY | {"stage": "ppo"})


def test_max_samples_takes_the_first_rows_and_the_alpaca_template_has_its_preamble(model, tokenizer):
    rows = [{"instruction": "Count.", "input": f"to {number}", "output": f"Done {number}"} for number in range(20)]
    result = ported(with_rows(model, rows, template="alpaca", max_samples=3, per_device_train_batch_size=3))
    preamble = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    )
    assert documents_of(result.file) == [
        supervised(
            tokenizer, f"{preamble}\n\n### Instruction:\nCount.\nto {n}\n\n### Response:\n", f"Done {n}</s>", "\n\n"
        )
        for n in range(3)
    ]
    inspection = packing.inspect(result.file)
    assert inspection["examples_per_step"] == 3
    assert any("lower train.packs_per_step to keep the batch size" in warning for warning in inspection["warnings"])


def test_only_the_columns_that_dataset_info_lists_are_read(model, tokenizer):
    rows = [{"ask": "Hi", "reply": "Yo", "input": "unread", "system": "unread", "past": [["A", "B"]]}]
    info = {"columns": {"prompt": "ask", "response": "reply", "history": "past"}}
    result = ported(with_rows(model, rows, info, template="default"))
    pieces = ["Human: A</s>\nAssistant:", "B</s>", "\nHuman: Hi</s>\nAssistant:", "Yo</s>", "\n"]
    assert documents_of(result.file) == [supervised(tokenizer, *pieces)]


@pytest.mark.parametrize(
    ("stage", "info", "row", "answers"),
    [
        (
            "sft",
            {
                "formatting": "sharegpt",
                "columns": {"messages": "chat"},
                "tags": {
                    "role_tag": "role",
                    "content_tag": "content",
                    "user_tag": "user",
                    "assistant_tag": "assistant",
                },
            },
            {"chat": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
            ["Yes"],
        ),
        (
            "dpo",
            {"ranking": True, "columns": {"prompt": "question", "chosen": "good", "rejected": "bad"}},
            {"question": "Hi", "good": "Yes", "bad": "No"},
            ["Yes", "No"],
        ),
        (
            "kto",
            {"columns": {"prompt": "question", "response": "reply", "kto_tag": "liked"}},
            {"question": "Hi", "reply": "No", "liked": False},
            ["No"],
        ),
        (
            "kto",
            {"formatting": "sharegpt", "columns": {"messages": "conversations", "kto_tag": "liked"}},
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "No"}], "liked": False},
            ["No"],
        ),
    ],
)
def test_the_qwen_template_brings_its_system_prompt(model, stage, info, row, answers):
    result = ported(with_rows(model, [row], info, template="qwen", stage=stage))
    assert "NOT_CARRIED" not in result.fates.values()
    tokenizer = load_pretrained(result.config).tokenizer
    prompt = (
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert documents_of(result.file) == [
        supervised(tokenizer, prompt, f"{answer}<|im_end|>", "\n") for answer in answers
    ]


@pytest.mark.parametrize(
    ("folder", "keys"), [("project/data", {}), ("project/examples/lora", {}), ("sets", {"dataset_dir": "sets"})]
)
def test_dataset_info_is_found_in_dataset_dir_or_near_the_config(folder, keys):
    tags = {"user_tag": "customer", "assistant_tag": "gpt"}
    save_json(f"{folder}/dataset_info.json", {"mine": {"file_name": "x.json", "formatting": "sharegpt", "tags": tags}})
    original = Path("project/examples/lora/sft.yaml")
    original.parent.mkdir(parents=True, exist_ok=True)
    original.write_text(yaml.safe_dump({"model_name_or_path": "org/model", "dataset": "mine", **keys}))
    result = ported(original)
    assert Path(result.config.data.sources[0].path).resolve() == Path(folder, "x.json").resolve()
    assert result.fates["dataset_info.mine.tags.user_tag"] == "NOT_CARRIED"
    assert result.fates["dataset_info.mine.tags.assistant_tag"] == "CARRIED"


def test_a_dataset_that_is_not_described_is_listed_as_a_guess():
    config = {"model_name_or_path": "org/model", "dataset": "mine"}
    assert "data/dataset_info.json was not found" in ported(config).report
    save_json("data/dataset_info.json", {"mined": {"file_name": "x.json"}})
    result = ported(config)
    assert result.fates["dataset"] == "NOT_CARRIED"
    assert "Did you mean 'mined'?" in " ".join(result.report.split())


def test_freeze_tuning_trains_only_the_last_layers(model):
    given = {"model_name_or_path": str(model), "finetuning_type": "freeze", "freeze_trainable_layers": 1}
    patterns = ported(LLAMA_FACTORY | given).config.model.freeze
    loaded = AutoModelForCausalLM.from_pretrained(model)
    names = {name for name, _ in loaded.named_parameters()}
    last_layer = f".{loaded.config.num_hidden_layers - 1}."
    assert names - set(match_parameters(loaded, patterns, "")) == {name for name in names if last_layer in name}
