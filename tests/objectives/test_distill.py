"""Distillation's loss and gradient, against a plain loop over separate documents, and against TRL."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.families import family_config
from packing.core.columns import LOSS_WEIGHTS, TOP_IDS, TOP_LOG_PROBS
from packing.core.tokens import IGNORE, Packs
from packing.engine.loading.blueprint import Blueprint
from packing.model.heads.base import CHUNK_LOGITS
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.distill import Distill
from packing.stream.batching.steps import RankStep
from tests.engine.steps import engine_of
from tests.model.tiny import VOCAB, prompts_with_answers, relative_error, tiny_config, tiny_model

PROMPT = 6
WIDER = {"hidden_size": 48, "num_hidden_layers": 3}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 14 * VOCAB)


def branching_packs(weighted=True):
    """Make two prompts with two answers each. The answers to one prompt begin alike, so they share targets too."""
    documents = np.array(prompts_with_answers(prompts=2, prompt=PROMPT + 2, answers=2, answer=5), np.int32)
    labels = documents.copy()
    labels[:, :PROMPT] = IGNORE
    packs = Packs.of(documents.ravel(), labels.ravel(), np.full(len(documents), documents.shape[1]))
    weights = np.random.default_rng(0).uniform(0.5, 2, documents.size).astype(np.float32)
    return packs.with_columns({LOSS_WEIGHTS: weights}) if weighted else packs


def divergences(student, teacher, reverse_kl):
    """Compute the textbook formulas, from probabilities [targets, classes]."""

    def kl(left, right):
        return (left * (left / right).log()).sum(-1)

    if reverse_kl in (0, 1):
        return kl(student, teacher) if reverse_kl else kl(teacher, student)
    mixture = reverse_kl * teacher + (1 - reverse_kl) * student
    return reverse_kl * kl(teacher, mixture) + (1 - reverse_kl) * kl(student, mixture)


def logits_of_targets(model, packs):
    model.set_attn_implementation("eager")  # in transformers 5.17, sdpa leaves out Gemma 2's cap on attention scores
    documents = torch.tensor(packs.ids).long().split(packs.lengths.tolist())
    return torch.cat(
        [model(input_ids=ids[None], use_cache=False).logits[0, PROMPT - 1 : -1] for ids in documents]
    ).double()


def start(student_config, adapter=None, **options):
    """Return an engine, and a plain copy of its model."""
    copies = []

    def keep_a_copy(model):
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.2)
        copies.append(copy.deepcopy(model))

    engine = engine_of(student_config, adapter=adapter, before=keep_a_copy, token_accuracy=True, **options)
    return engine, copies[0]


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_matches(engine, objective, packs, plain_student, logits, target_divergences):
    is_target = packs.labels != IGNORE
    labels = torch.tensor(packs.labels[is_target]).long()
    weights = torch.tensor(packs.column(LOSS_WEIGHTS)[is_target])
    divergence = (target_divergences * weights).sum() / weights.sum()
    cross_entropy = (F.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()
    loss = divergence + objective.sft_weight * cross_entropy
    loss.backward()

    work = RankStep.made_up([packs])
    metrics = {"divergence": divergence.item(), "cross_entropy": cross_entropy.item()}
    for result in (engine.forward_backward(work, objective), engine.forward(work, objective)):
        assert result.loss == pytest.approx(loss.item(), rel=1e-4)
        assert result.metrics == pytest.approx(metrics, rel=1e-4)
        assert result.correct_tokens == (logits.argmax(-1) == labels).sum()
    assert relative_error(gradient_of(engine.model), gradient_of(plain_student)) < 1e-4


@pytest.mark.parametrize(
    ("student", "teacher", "adapter", "options"),
    [
        (tiny_config("llama"), tiny_config("gemma2", hidden_size=48), None, {}),
        (tiny_config("gemma2"), tiny_config("granite", **WIDER), None, {"temperature": 2, "sft_weight": 0.5}),
        (tiny_config("cohere"), tiny_config("mixtral", vocab_size=128), None, {"reverse_kl": 1, "sft_weight": 1}),
        (tiny_config("phi", vocab_size=128), tiny_config("gpt2", resid_pdrop=0.5), None, {"reverse_kl": 0.3}),
        (tiny_config("granite"), tiny_config("phi"), Adapter(4, targets=("q_proj", "lm_head")), {"temperature": 0.7}),
        (tiny_config("llama"), family_config("Qwen3-Next"), None, {"sft_weight": 1}),
    ],
    ids=["capped teacher", "capped student", "padded mixture", "padded student", "adapter on the head", "hybrid"],
)
def test_a_teacher_of_any_family_gives_the_plain_loss_and_gradient(alone, student, teacher, adapter, options):
    objective = Distill(teacher="given", **options)
    plain_teacher = Blueprint(teacher).skeleton("cpu").eval()
    engine, plain_student = start(student, adapter, teacher=copy.deepcopy(plain_teacher), share_prefixes=True)
    assert engine.sharing
    packs = branching_packs()

    logits = logits_of_targets(plain_student, packs)
    teacher_logits = logits_of_targets(plain_teacher, packs).detach()
    width = min(student.vocab_size, teacher.vocab_size)
    probs = [(both[:, :width] / objective.temperature).softmax(-1) for both in (logits, teacher_logits)]
    assert_matches(engine, objective, packs, plain_student, logits, divergences(*probs, objective.reverse_kl))
    assert not any(weight.requires_grad or weight.grad is not None for weight in engine.teacher.packed.parameters())


def test_a_teacher_that_cannot_share_and_makes_its_own_logits_is_still_right(alone):
    teacher_config = family_config("Mamba")  # sharing saves it nothing
    plain_teacher = Blueprint(teacher_config).skeleton("cpu").eval()
    student = tiny_config("llama", vocab_size=teacher_config.vocab_size)
    engine, plain_student = start(student, teacher=copy.deepcopy(plain_teacher), shared=0.5)
    assert not engine.sharing
    assert engine.checked.why_not_shared.startswith("the teacher cannot share")
    engine.teacher.packed.logit_map = None
    packs = branching_packs()

    logits = logits_of_targets(plain_student, packs)
    teacher_probs = logits_of_targets(plain_teacher, packs).detach().softmax(-1)
    expected = divergences(logits.softmax(-1), teacher_probs, reverse_kl=0)
    assert_matches(engine, Distill(teacher="given"), packs, plain_student, logits, expected)


def test_the_compiled_head_gives_the_same_and_compiles_once(alone):
    objective = Distill(teacher="given", temperature=2, reverse_kl=0.5, sft_weight=0.5)
    plain_teacher = tiny_model("gemma2").eval()
    engine, plain_student = start(
        "llama", teacher=copy.deepcopy(plain_teacher), objective=objective, compile=True, share_prefixes=False
    )
    packs = branching_packs()
    logits = logits_of_targets(plain_student, packs)
    probs = [(both / 2).softmax(-1) for both in (logits, logits_of_targets(plain_teacher, packs).detach())]
    assert_matches(engine, objective, packs, plain_student, logits, divergences(*probs, reverse_kl=0.5))
    assert engine.compiler.recompiled() is None


@pytest.mark.parametrize("reverse_kl", [0, 0.3, 1])
def test_each_copy_of_a_shared_target_keeps_its_own_top_k_and_the_rest_is_one_class(alone, reverse_kl):
    objective = Distill(reverse_kl=reverse_kl, sft_weight=0.25)
    engine, plain_student = start("gemma2", share_prefixes=True)
    packs = branching_packs()
    top = (3 * torch.randn(len(packs.ids), VOCAB)).log_softmax(-1).topk(4)
    top_ids = top.indices.clone()
    top_ids[::3, 2:] = -1  # these have only two entries
    packs = packs.with_columns({TOP_IDS: top_ids.int().numpy(), TOP_LOG_PROBS: top.values.numpy()})

    def with_rest(probs):
        return torch.cat([probs, 1 - probs.sum()[None]])

    logits = logits_of_targets(plain_student, packs)
    is_target = torch.tensor(packs.labels != IGNORE)
    expected = []
    for probs, ids, log_probs in zip(logits.softmax(-1), top_ids[is_target], top.values[is_target], strict=True):
        teacher_probs = log_probs[ids >= 0].double().exp()
        expected.append(divergences(with_rest(probs[ids[ids >= 0]]), with_rest(teacher_probs), reverse_kl))
    assert_matches(engine, objective, packs, plain_student, logits, torch.stack(expected))


def test_the_top_k_of_the_whole_vocabulary_gives_what_the_teacher_gives(alone):
    engine, plain_student = start("llama")
    packs = branching_packs()
    teacher_log_probs = logits_of_targets(tiny_model("qwen2", **WIDER), packs).detach().log_softmax(-1)
    log_probs = np.zeros((len(packs.ids), VOCAB), np.float32)
    log_probs[packs.labels != IGNORE] = teacher_log_probs.numpy()
    packs = packs.with_columns({TOP_IDS: np.tile(np.arange(VOCAB), (len(packs.ids), 1)), TOP_LOG_PROBS: log_probs})

    logits = logits_of_targets(plain_student, packs)
    expected = divergences(logits.softmax(-1), teacher_log_probs.exp(), reverse_kl=0)
    assert_matches(engine, Distill(), packs, plain_student, logits, expected)


def test_the_loss_and_gradient_are_those_of_trls_trainer(alone, tokenizer, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    plain_teacher = tiny_model("gemma2", hidden_size=48).eval()
    engine, plain_student = start("llama", teacher=copy.deepcopy(plain_teacher), share_prefixes=True)
    trainer = trl.DistillationTrainer(
        model=plain_student,
        teacher_model=plain_teacher,
        args=trl.DistillationConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_dict({"prompt": ["unused"]}),
        processing_class=copy.deepcopy(tokenizer),
    )
    packs = branching_packs(weighted=False)
    ids = pad_sequence(torch.tensor(packs.ids).long().split(packs.lengths.tolist()), batch_first=True)
    inputs = {
        "prompt_ids": ids[:, :PROMPT],
        "prompt_mask": torch.ones_like(ids[:, :PROMPT]),
        "completion_ids": ids[:, PROMPT:],
        "completion_mask": torch.ones_like(ids[:, PROMPT:]),
    }
    for reverse_kl, temperature in [(0.0, 1.0), (0.0, 2.0), (1.0, 0.5), (0.3, 1.5)]:
        trainer.beta = reverse_kl
        trainer.temperature = temperature
        loss = trainer.compute_loss(plain_student, inputs)
        loss.backward()
        objective = Distill(teacher="given", temperature=temperature, reverse_kl=reverse_kl)
        assert engine.forward_backward(RankStep.made_up([packs]), objective).loss == pytest.approx(
            loss.item(), rel=1e-4
        )
        assert relative_error(gradient_of(engine.model), gradient_of(plain_student)) < 1e-4
        engine.zero_grad()
        plain_student.zero_grad()
