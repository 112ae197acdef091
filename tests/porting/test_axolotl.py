"""Converting axolotl's configs."""

from pathlib import Path

import pytest

import packing
from packing import PackingError
from packing.tokenization.pretrained import load_pretrained
from tests.porting.ports import AXOLOTL, ported, save_json, supervised, value_of
from tests.support import documents_of

QLORA = """
base_model: org/model
model_type: AutoModelForCausalLM
load_in_4bit: true
load_in_8bit: false
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
lora_modules_to_save: [lm_head]
lora_model_dir:
chat_template: chatml
datasets:
  - path: org/chats
    name: english
    split: train[:10%]
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: text}
    roles: {user: [human], assistant: [helper]}
    roles_to_train: [assistant]
val_set_size: 0.05
sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 2e-4
warmup_steps: 10
adam_beta2: 0.95
eval_steps: 50
saves_per_epoch: 1
early_stopping_patience: 3
neftune_noise_alpha: 5
flash_attention: true
wandb_project: tuning
wandb_name: first
special_tokens: {eos_token: <|im_end|>, bos_token: <s>}
my_plugin: {strength: 3, nested: {deep: false}}
output_dir: out/qlora
"""


def test_a_qlora_config_is_carried_and_what_is_lost_is_listed():
    result = ported(QLORA, gpus=2)
    expected = {
        "model.quantize": "nf4",
        "model.eos_token": "<|im_end|>",
        "model.lora.rank": 32,
        "model.lora.alpha": 16,
        "model.lora.dropout": 0.05,
        "model.lora.targets": ["q_proj", "v_proj"],
        "model.lora.modules_to_save": ["lm_head"],
        "data.sources.0.path": "hf://datasets/org/chats",
        "data.sources.0.subset": "english",
        "data.sources.0.split": "train[:10%]",
        "data.sources.0.format": "sharegpt",
        "data.chat_template": "chatml",
        "data.holdout": 0.05,
        "data.seq_len": 4096,
        "data.packing": "auto",
        "train.packs_per_step": 2 * 4 * 2,
        "train.epochs": 2,
        "train.optimizer": "adamw_8bit",
        "train.lr": 2e-4,
        "train.warmup": 10,
        "train.betas": [0.9, 0.95],
        "train.eval_every": 50,
        "train.early_stopping": 3,
        "run.dir": str(Path("out/qlora").absolute()),
        "run.name": "first",
        "run.trackers": ["tensorboard", "wandb"],
    }
    assert {key: value_of(result.config, key) for key in expected} == expected
    assert {key for key, fate in result.fates.items() if fate == "NOT_CARRIED"} == {
        "datasets.0.message_property_mappings.content",
        "datasets.0.roles.assistant",
        "neftune_noise_alpha",
        "special_tokens.bos_token",
        "my_plugin.strength",
        "my_plugin.nested.deep",
    }
    for key in (line.partition(":")[0] for line in QLORA.splitlines() if line[:1].isalpha()):
        assert any(listed.partition(".")[0] == key for listed in result.fates), key
    for key in result.fates:
        assert key in result.file.read_text()


def test_axolotls_defaults_are_written_out():
    config = ported(AXOLOTL).config
    train = config.train
    assert (train.schedule, train.min_lr_ratio, train.weight_decay, train.warmup) == ("cosine", 0, 0, 0.03)
    assert (train.epochs, train.packs_per_step) == (1, 1)
    assert (config.data.seq_len, config.data.overlong, config.data.packing, config.data.seed) == (
        512,
        "drop",
        "none",
        42,
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_steps": 5000, "num_epochs": 1}, {"train.max_steps": 5000, "train.epochs": None, "train.warmup": 100}),
        ({"cosine_min_lr_ratio": 0.2}, {"train.min_lr_ratio": 0.2}),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"train.schedule": "constant", "train.warmup": 0}),
        ({"val_set_size": 0.1, "evals_per_epoch": 3}, {"train.eval_every": "1/3 epochs", "train.eval_on_start": True}),
        ({"save_steps": 0.25, "num_epochs": 2}, {"run.checkpoint_every": "0.5 epochs"}),
        ({"max_grad_norm": 0}, {"train.max_grad_norm": None}),
        ({"train_on_inputs": True}, {"data.targets": "all"}),
        ({"excess_length_strategy": "raise"}, {"data.overlong": "error"}),
        ({"bf16": False}, {"model.dtype": "float32"}),
        ({"batch_size": 12, "micro_batch_size": 4}, {"train.packs_per_step": 12}),
        ({"dp_shard_size": 4, "context_parallel_size": 2}, {"train.packs_per_step": 4, "train.sequence_parallel": 2}),
        ({"val_set_size": 200}, {"data.sources.0.split": "train[200:]", "data.eval.0.split": "train[:200]"}),
        ({"test_datasets": [{"path": "org/held"}]}, {"data.eval.0.split": "test"}),
        ({"fsdp_config": {"offload_params": True}}, {"train.sharding": "fsdp"}),
        ({"deepspeed": {"zero_optimization": {"stage": 0}}}, {"train.sharding": "ddp"}),
        ({"rl": "dpo", "rl_beta": 0.3, "dpo_label_smoothing": 0.1}, {"train.beta": 0.3, "train.label_smoothing": 0.1}),
        ({"rl": "dpo", "adapter": "lora", "lora_dropout": 0.1}, {"model.lora.dropout": 0}),
        ({"rl": "orpo", "orpo_alpha": 0.2}, {"train.objective": "orpo", "train.beta": 0.2}),
        ({"rl": "simpo", "rl_beta": 2}, {"train.beta": 2, "train.sft_weight": 1, "train.simpo_gamma": 0.5}),
        ({"rl": "kto", "kto_undesirable_weight": 1.5}, {"train.undesirable_weight": 1.5}),
        ({"rl": "grpo", "trl": {"beta": 0.04, "epsilon_high": 0.28}}, {"train.beta": 0.04, "train.epsilon_high": 0.28}),
        ({"reward_model": True, "num_labels": 1}, {"train.objective": "reward"}),
        (
            {"adapter": "lora", "lora_target_modules": r"layers\.\d+\.(q|k)_proj"},
            {"model.lora.targets": ["q_proj", "k_proj"]},
        ),
        (
            {"pretraining_dataset": [{"path": "org/web", "text_column": "body", "skip": 7}], "max_steps": 9},
            {"data.sources.0.columns": {"text": "body"}, "data.sources.0.split": "train[7:]", "data.overlong": "split"},
        ),
        (
            {"datasets": [{"path": "org/rows", "data_files": ["a.jsonl", "b.jsonl"], "type": "completion"}]},
            {"data.sources.1.path": "hf://datasets/org/rows/b.jsonl", "data.sources.1.split": None},
        ),
        (
            {"datasets": [{"path": "a/b", "type": "chat_template", "field_system": "persona"}]},
            {"data.sources.0.columns": {"system": "persona"}},
        ),
        (
            {"datasets": [{"path": "a/b", "type": "sharegpt", "conversation": "chatml"}]},
            {"data.chat_template": "chatml"},
        ),
        ({"datasets": [{"path": "json", "data_files": "/d/rows.json"}]}, {"data.sources.0.path": "/d/rows.json"}),
    ],
)
def test_a_setting_gets_its_counterpart(given, expected):
    config = ported(AXOLOTL | given).config
    assert {key: value_of(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ({"load_in_8bit": True, "adapter": "lora"}, "load_in_8bit"),
        ({"optimizer": "lion_8bit"}, "optimizer"),
        ({"lr_scheduler": "one_cycle"}, "lr_scheduler"),
        ({"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters"),
        ({"tokenizer_use_fast": False}, "tokenizer_use_fast"),
        ({"fp16": True}, "fp16"),
        ({"adapter": "lora", "peft_init_lora_weights": False}, "peft_init_lora_weights"),
        ({"liger_use_token_scaling": True}, "liger_use_token_scaling"),
        ({"rl": "dpo", "dpo_loss_type": ["hinge"]}, "dpo_loss_type"),
        ({"rl": "grpo", "trl": {"reward_funcs": ["rewards.length"]}}, "trl.reward_funcs"),
        ({"fsdp_config": {"fsdp_offload_params": True}}, "fsdp_config.fsdp_offload_params"),
        ({"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "deepspeed.scheduler.type"),
        ({"datasets": [{"path": "a/b", "type": "chat_template", "train_on_eos": "none"}]}, "datasets.0.train_on_eos"),
        (
            {"datasets": [{"path": "a/b", "type": "chat_template", "roles_to_train": ["user"]}]},
            "datasets.0.roles_to_train",
        ),
        ({"datasets": [{"path": "a/b", "type": "metharme"}]}, "datasets.0.type"),
    ],
)
def test_a_key_that_changes_the_run_and_has_no_counterpart_is_not_carried(given, key):
    assert ported(AXOLOTL | given).fates[key] == "NOT_CARRIED"


def test_a_misspelt_key_and_one_of_the_other_trainer_get_a_hint():
    report = " ".join(ported(AXOLOTL | {"weight_decy": 0.1, "cutoff_len": 9, "weight_tying": True}).report.split())
    assert report.count("Did you mean") == 1
    assert "Did you mean 'weight_decay'?" in report
    assert "see data.seq_len" in report


def test_an_objective_with_no_counterpart_is_refused():
    with pytest.raises(PackingError, match="rl is ebft, which has no counterpart"):
        ported(AXOLOTL | {"rl": "ebft"})


def test_alpaca_rows_get_their_preamble_and_only_the_answer_has_a_loss(model, tokenizer):
    rows = [
        {"instruction": "Add them.", "input": "2 and {3}", "output": "It is 5."},
        {"instruction": "Say hello.", "input": "", "output": "Hello"},
    ]
    dataset = {"path": save_json("rows.json", rows), "type": "alpaca"}
    result = ported(AXOLOTL | {"base_model": str(model), "datasets": [dataset]})
    with_input = (
        "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nAdd them.\n\n### Input:\n2 and {3}\n\n"
        "### Response:\n"
    )
    without_input = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nSay hello.\n\n### Response:\n"
    )
    assert documents_of(result.file) == [
        supervised(tokenizer, with_input, "It is 5.</s>"),
        supervised(tokenizer, without_input, "Hello</s>"),
    ]
    assert packing.inspect(result.file)["examples_per_step"] == 1


def test_a_format_of_the_users_own_is_written_as_axolotl_would(model, tokenizer):
    rows = [
        {"ask": "One?", "input": "hint", "reply": "1", "system": "Mine."},
        {"ask": "Two?", "input": "", "reply": "2"},
    ]
    formats = {
        "system_prompt": "Be {brief}.",
        "system_format": "<{system}>",
        "field_instruction": "ask",
        "field_output": "reply",
        "format": "A {instruction}\n",
        "no_input_format": "B {instruction}\n",
    }
    dataset = {"path": save_json("rows.json", rows), "type": formats}
    result = ported(AXOLOTL | {"base_model": str(model), "datasets": [dataset]})
    assert documents_of(result.file) == [
        supervised(tokenizer, "<Mine.>A One?\n", "1</s>"),
        supervised(tokenizer, "<Be {brief}.>B Two?\n", "2</s>"),
    ]


@pytest.mark.parametrize(
    ("objective", "kind", "row", "answers"),
    [
        ("dpo", "chatml.intel", {"question": "Hi", "chosen": "Yes", "rejected": "No"}, ["Yes", "No"]),
        ("dpo", "chatml.icr", {"input": "Hi", "chosen": "Yes", "rejected": "No"}, ["Yes", "No"]),
        ("kto", "chatml.argilla", {"instruction": "Hi", "completion": "No", "label": False}, ["No"]),
    ],
)
def test_preference_rows_are_rendered_in_the_types_template(model, objective, kind, row, answers):
    dataset = {"path": save_json("rows.json", [row]), "type": kind, "split": "train"}
    result = ported(AXOLOTL | {"base_model": str(model), "rl": objective, "datasets": [dataset]})
    tokenizer = load_pretrained(result.config).tokenizer
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert documents_of(result.file) == [
        supervised(tokenizer, prompt, f"{answer}<|im_end|>", "\n") for answer in answers
    ]


def test_a_template_that_is_written_in_the_config_is_saved_beside_the_new_one():
    jinja = "{% for message in messages %}\n{{ message.content }}{% endfor %}"
    result = ported(AXOLOTL | {"chat_template": "jinja", "chat_template_jinja": jinja})
    assert Path(result.config.data.chat_template).read_text() == jinja
