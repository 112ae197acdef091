"""`Engine.generate`: its prompts and its rollouts. tests/engine/test_generation.py has the sampling itself."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from packing import PackingError
from tests.training.own_loop.plain import engine_of, plain_log_probs, plain_model

QUESTION = [{"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def chat_engine(model):
    overrides = ["data.chat_template=chatml", "data.system_prompt=red", "data.seq_len=128"]
    overrides += ["model.lora.rank=4", "model.lora.modules_to_save=[lm_head]"]
    with engine_of(model, *overrides) as engine:
        yield engine


def prompt_of(rollout):
    return rollout["input_ids"][: rollout["labels"].count(-100)]


def test_rollouts_have_the_log_probs_of_transformers_and_train_with_a_ratio_of_one(engine, model):
    prompts = [{"prompt": "the cat sat", "label": 0}, {"input_ids": [5, 9, 7], "label": 1}]
    rollouts = engine.generate(prompts, n=3, max_tokens=6, temperature=0.7, seed=1, as_chat=False)
    groups = [rollout["group"] for rollout in rollouts]
    assert list(map(groups.index, groups)) == [0, 0, 0, 3, 3, 3]
    assert [rollout["prompt"] for rollout in rollouts] == [prompts[0]] * 3 + [prompts[1]] * 3
    plain = plain_model(model)
    for rollout in rollouts:
        start = len(prompt_of(rollout))
        assert rollout["labels"][start:] == rollout["input_ids"][start:]
        assert rollout["old_log_probs"] == pytest.approx(
            [0] * start + plain_log_probs(plain, rollout).tolist(), abs=1e-5
        )

    for number, rollout in enumerate(rollouts):
        rollout["reward"] = number % 3
    metrics = engine.forward_backward(rollouts, "grpo", epsilon=1e-4)
    assert (metrics["clip_share"], metrics["groups"]) == (0, 2)
    engine.optim_step(lr=1e-2)
    assert engine.forward_backward(rollouts, "grpo", epsilon=1e-4)["clip_share"] > 0.5


def test_the_rollouts_of_several_calls_can_be_joined(engine, tmp_path):
    def draw(*prompts, seed=None):
        return engine.generate(prompts, n=2, max_tokens=1, seed=seed)

    save = engine.save(tmp_path)
    rollouts = draw([5, 6], [5, 6]) + draw([5, 6]) + draw([5, 7], seed=0) + draw([5, 8], seed=0)
    engine.load(save)  # as after a restart
    rollouts += draw([5, 9])
    rows = [rollout | {"reward": number // 2} for number, rollout in enumerate(rollouts)]
    metrics = engine.forward_backward(rows, "grpo")
    assert (metrics["groups"], metrics["equal_groups"]) == (6, 6)


def test_each_kind_of_prompt_gets_the_tokens_that_transformers_gives_it(chat_engine):
    tokenizer = chat_engine.tokenizer

    def chat_ids(system):
        messages = [{"role": "system", "content": system}, *QUESTION]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    ids = chat_ids("red")
    alike = [
        "the cat",
        QUESTION,
        [{"from": "human", "value": "the cat"}],
        {"prompt": "the cat", "messages": None},
        {"messages": tuple(QUESTION)},
        tokenizer.decode(ids),  # rendered already
        torch.tensor(ids),
        {"input_ids": np.array([0, *ids]), "attention_mask": [0] + [1] * len(ids)},
    ]
    rollouts = chat_engine.generate([*alike, {"prompt": "the cat", "system": "dog"}], max_tokens=1)
    assert list(map(prompt_of, rollouts)) == [ids] * len(alike) + [chat_ids("dog")]
    assert chat_engine.forward_backward(rollouts, "sft")["target_tokens"] == len(rollouts)  # `prompt` is not read
    chat_engine.zero_grad()
    (continued,) = chat_engine.generate(["the cat"], max_tokens=1, as_chat=False)
    assert prompt_of(continued) == tokenizer("the cat").input_ids


@pytest.mark.parametrize("make_table", [pd.DataFrame, pa.table, datasets.Dataset.from_dict, dict])
def test_a_table_of_prompts_gives_what_its_rows_do(chat_engine, make_table):
    table = make_table({"messages": [QUESTION], "answer": ["sat"]})
    rows = [{"messages": QUESTION, "answer": "sat"}]
    assert chat_engine.generate(table, max_tokens=2, seed=0) == chat_engine.generate(rows, max_tokens=2, seed=0)


def test_an_answer_ends_where_it_does_on_the_export(chat_engine, tmp_path):
    for _ in range(30):
        chat_engine.forward_backward([{"messages": [*QUESTION, {"role": "assistant", "content": "sat"}]}])
        chat_engine.optim_step(lr=3e-2)
    (whole,) = chat_engine.generate([QUESTION], max_tokens=20, temperature=0)
    (cut,) = chat_engine.generate([QUESTION], max_tokens=1, temperature=0)
    assert (whole["text"], whole["finished"], cut["finished"]) == ("sat", True, False)

    folder = chat_engine.export(tmp_path)
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    served = AutoModelForCausalLM.from_pretrained(folder).generate(**chat, max_new_tokens=20)
    assert whole["input_ids"] == served[0].tolist()


def test_without_a_seed_each_call_draws_anew_and_a_loaded_save_draws_the_same_again(engine, tmp_path):
    def draw():
        return engine.generate([[5, 9, 7]], max_tokens=6)[0]["input_ids"]

    save = engine.save(tmp_path)
    draws = [draw(), draw()]
    assert draws[0] != draws[1]
    engine.load(save)
    engine.generate([[5]], max_tokens=1, temperature=0)  # an evaluation draws nothing
    assert [draw(), draw()] == draws
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[5], [5] * 57], {}, r"prompts\[1\] has 57 tokens. With max_tokens=8, that is over the 64 .*data.seq_len"),
        ("the cat", {}, r"give \[prompt\]"),
        (QUESTION, {}, r"prompts\[0\]: it is a message"),
        (["the cat", ""], {}, r"prompts\[1\]: it is empty"),
        ([[]], {}, "it is empty"),
        ([None], {}, "it should be a string"),
        (["\ud800"], {}, "it cannot be read"),
        ([{"question": "the cat"}], {}, "`prompt`, `messages` or `input_ids` .it has question"),
        ([[5, 320]], {}, "outside the vocabulary of 320"),
        ([[5, 1.5]], {}, "not a list of whole numbers"),
        ([[*QUESTION, {"role": "assistant", "content": "sat"}]], {}, "ends with the assistant's message"),
        ([{"prompt": "the cat", "images": ["cat.png"]}], {}, "a rollout holds only tokens"),
        ([{"prompt": "the cat", "system": "red"}], {"as_chat": False}, "'system' has no place"),
        (["the cat"], {"n": 0}, "`n` should be"),
        (["the cat"], {"max_tokens": 2.5}, "`max_tokens` should be"),
        (["the cat"], {"temperature": -1}, "`temperature` should be"),
        (["the cat"], {"seed": "one"}, "`seed` should be"),
    ],
)
def test_a_bad_prompt_or_argument_is_named(engine, prompts, options, message):
    with pytest.raises(PackingError, match=message):
        engine.generate(prompts, **{"max_tokens": 8} | options)
