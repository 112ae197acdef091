"""Generation on the engine's weights. `test_families.py` tries it on every family, and `test_vision.py` on images."""

import copy

import numpy as np
import pytest
import torch
from transformers import DynamicLayer

from benchmarks.families import family_config
from packing.engine.generation import generate
from packing.engine.generation.batches import BatchLimits, MemoryModel
from packing.engine.generation.sampling import Request, Sampling, Way
from packing.engine.loading.blueprint import Blueprint
from packing.model.weights.adapter_settings import Adapter
from tests.engine.steps import SFT, engine_of, figures_of, random_prompts, train_step, without_cpp, work_of
from tests.model.tiny import tiny_config
from tests.training.ranks import on_ranks, patch_rank

PROMPTS = random_prompts([12, 30, 1, 5, 12])
GREEDY = Sampling(8)
SAMPLED = Sampling(10, answers=3, temperature=1.0, seed=5)
MANY_STOPS = list(range(2, 16))  # so that answers end at different times


def plain_twin(config, **blueprint):
    """Make the model that `engine_of` starts from."""
    torch.manual_seed(0)
    return Blueprint(config, **blueprint).skeleton("cpu").eval()


def greedy_alone(model, prompt):
    ids = torch.tensor([prompt.ids])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=GREEDY.max_tokens, do_sample=False)
    return whole[0, len(prompt.ids) :].tolist()


def greedy_ids(engine):
    return [answer.ids for (answer,) in engine.generate(PROMPTS, GREEDY)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {}),  # transformers' SDPA would leave out its cap
        ("llama", {"offload": True, "sharding": "fsdp"}),
        ("llama", {"float8": True}),
        ("mistral", {"adapter": Adapter(4, dropout=0.5), "activation_checkpointing": "selective"}),
    ],
    ids=["capped attention", "offload", "float8", "lora"],
)
def test_greedy_answers_are_those_of_transformers_on_the_trained_weights(alone, kind, settings):
    config = tiny_config(kind, eos_token_id=MANY_STOPS)
    engine = engine_of(config, **settings)
    untrained = greedy_ids(engine)
    train_step(engine, work_of([30, 20]), lr=0.05)
    plain = plain_twin(config, adapter=settings.get("adapter"))
    plain.set_attn_implementation("eager")
    weights = engine.model.state_dict().items()
    plain.load_state_dict({name: getattr(weight, "full_tensor", weight.clone)() for name, weight in weights})

    answers = [answer for (answer,) in engine.generate(PROMPTS, GREEDY)]
    assert [answer.ids for answer in answers] == [greedy_alone(plain, prompt) for prompt in PROMPTS] != untrained
    assert [answer.finished for answer in answers] == [answer.ids[-1] in MANY_STOPS for answer in answers]


def test_a_compiled_engine_generates_between_backward_and_the_update_and_compiles_nothing_more(alone):
    def figures_after_a_step(engine, between):
        engine.forward_backward(work_of([30, 20]), SFT)
        between()
        engine.optim_step(0.01)
        return figures_of(engine, [[9, 5]])

    expected = figures_after_a_step(engine_of("llama"), lambda: None)
    engine = engine_of("llama", compile=True, sharding="fsdp", activation_checkpointing=True)
    assert figures_after_a_step(engine, lambda: engine.generate(PROMPTS, SAMPLED)) == pytest.approx(expected, rel=1e-4)
    assert engine.compiler.recompiled() is None
    assert engine.packed.training


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_tokens_are_drawn_from_the_whole_softmax_whatever_the_generation_config_says(alone, temperature):
    config = tiny_config("llama")
    engine = engine_of(config)
    stored = engine.model.generation_config
    stored.update(do_sample=True, top_k=2, top_p=0.5, temperature=0.1, repetition_penalty=5.0, num_beams=3)
    stored_before = copy.deepcopy(stored)
    draws = 4000
    (answers,) = engine.generate(PROMPTS[3:4], Sampling(1, answers=draws, temperature=temperature))

    with torch.no_grad():
        logits = plain_twin(config)(torch.tensor([PROMPTS[3].ids])).logits[0, -1]
    expected = draws * (logits / temperature).softmax(-1).numpy()
    counts = np.bincount([answer.ids[0] for answer in answers], minlength=len(expected))
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()
    assert engine.model.generation_config is stored and stored == stored_before


def test_answers_depend_on_the_seed_alone_and_leave_the_callers_random_numbers(alone, monkeypatch):
    engine = engine_of(tiny_config("llama", eos_token_id=MANY_STOPS))
    state = torch.get_rng_state()
    answers = engine.generate(PROMPTS, SAMPLED)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({tuple(answer.ids) for group in answers for answer in group}) > 12
    assert {answer.finished for group in answers for answer in group} == {True, False}
    assert engine.generate(PROMPTS, Sampling(10, answers=3, temperature=1.0, seed=6)) != answers

    monkeypatch.setattr(generate, "spare_memory", lambda _device: 0)  # each answer is a batch
    assert engine.generate(PROMPTS, SAMPLED) == answers


def test_a_prompt_is_computed_once_for_all_its_answers_and_each_new_token_once(alone):
    engine = engine_of(tiny_config("llama", eos_token_id=None))
    engine.generate(PROMPTS[:1], GREEDY)  # the first call also tries the ways
    shapes = []
    embedding = engine.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _module, args: shapes.append(tuple(args[0].shape))):
        engine.generate(PROMPTS[:2], SAMPLED)
    assert shapes == [(2, 29)] + [(6, 1)] * 10


def test_a_model_whose_cache_is_wrong_generates_without_one_and_says_so(alone, monkeypatch):
    said = []
    engine = engine_of("llama", log=said.append)
    plain = plain_twin(tiny_config("llama"))
    expected = [greedy_alone(plain, prompt) for prompt in PROMPTS]
    update = DynamicLayer.update
    monkeypatch.setattr(DynamicLayer, "update", lambda layer, keys, *args, **kw: update(layer, -keys, *args, **kw))
    assert greedy_ids(engine) == expected
    assert len(said) == 1 and "generates without one" in said[0]


def test_no_batch_exceeds_the_memory_or_the_largest_pass():
    prompts = random_prompts(sorted([*range(3, 200)] * 3, reverse=True))
    requests = [Request(prompt, answer) for prompt in range(len(prompts)) for answer in range(4)]
    memory = MemoryModel.of(tiny_config("llama"), is_eager=False, has_scans=False)
    limits = BatchLimits(memory, spare_bytes=4 << 20, prefill_tokens=600, way=Way(pads=True, shares_prefill=True))
    batches = list(limits.divide(requests, prompts, Sampling(50, answers=4)))
    assert [request for batch in batches for request in batch] == requests
    cached_bytes_per_token = 2 * 2 * 2 * 8 * 4  # keys and values, layers, their heads, a head's size, float32
    for batch in batches[:-1]:
        width = len(prompts[batch[0].prompt].ids)
        assert len({request.prompt for request in batch}) * width <= 600
        assert 1 << 18 < len(batch) * (width + 50) * cached_bytes_per_token <= 2 << 20


@pytest.mark.parametrize(
    ("family", "settings", "spare_bytes"),
    [
        ("Llama", {"sharding": "ddp"}, 1 << 30),
        ("Llama", {"sharding": "fsdp", "sequence_parallel": 2}, 1 << 30),
        ("Qwen3.5", {"sharding": "fsdp"}, 0),  # each layer is gathered for every token, and each answer is a batch
        ("Qwen3-MoE", {"expert_parallel": 2}, 1 << 30),
    ],
    ids=["ddp", "sequence parallelism", "fsdp with little memory", "expert parallelism"],
)
def test_two_ranks_give_the_answers_of_one_also_if_one_has_no_prompt(alone, family, settings, spare_bytes):
    def generate_between_steps(**settings):
        def set_stop_tokens(model):
            if torch.distributed.get_rank() == 0:  # the only one to load the generation config under FSDP
                model.generation_config.eos_token_id = list(range(2, 50))

        engine = engine_of(family_config(family), before=set_stop_tokens, **settings)
        before = figures_of(engine, [[9, 5]])
        answers = [engine.generate(PROMPTS[:count], Sampling(6, 2, 1.0)) for count in (3, 1, 0)]
        assert figures_of(engine, [[9, 5]]) == before
        return answers

    def on_a_rank():
        without_cpp()
        patch_rank(generate, "spare_memory", lambda _device: spare_bytes)
        return generate_between_steps(**settings)

    assert on_ranks(2, on_a_rank) == [generate_between_steps()] * 2
