"""The comparisons behind `packing verify`: a pack with its documents one by one, and a try of every worker."""

import functools
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.core.prefixes import PrefixTree
from packing.core.tokens import IGNORE, Packs
from packing.engine.build import Blueprint, set_precision
from packing.engine.hardware import hardware_notices
from packing.engine.layers import wrap_layers
from packing.engine.settings import StepSettings
from packing.model.attention.backends import autocast, compute_dtype, emulated
from packing.model.isolation.check import Check, reference_attention, relative_difference
from packing.model.isolation.prepare import naming_failures, prepare
from packing.model.isolation.sharing import why_not_shared
from packing.model.isolation.vision_check import prepare_images
from packing.model.packed import PackedModel, make_batch
from packing.model.structure import attention_of, layers_of, using_attention
from packing.model.vision import inputs_alone
from packing.storage.location import writing_to
from packing.stream.pack.block_packer import steps_from
from packing.stream.pack.decoding import with_pixels
from packing.training.context import Finished, Ready, WorkerContext
from packing.training.job import Job
from packing.training.network import bus_bandwidth, from_all_ranks, host_group
from packing.training.precision import choose_precision
from packing.training.settings import initial_weights

# Logits: over their spread. Loss: absolute, of the mean. Gradient: over its norm.
TOLERANCES = {
    torch.float32: {"logits": 1e-3, "loss": 1e-4, "gradient": 1e-3},
    torch.bfloat16: {"logits": 1e-1, "loss": 3e-2, "gradient": 2e-1},
}
_MOST_TOKENS = {"cuda": 4096, "cpu": 512}
_BRANCH_TOKENS = 48
_WHOLE_GRADIENT = 2e9  # parameters; above this, two gradients would not fit on one device
Document = tuple[np.ndarray, np.ndarray]  # ids and labels


@dataclass(frozen=True)
class _Pass:
    logits: Tensor
    loss: float
    gradient: list[Tensor]


def compare_with_separate(job: Job) -> dict[str, Any]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = initial_weights(job).load(notice).model
    dtype = choose_precision(job.config, device, lambda: model, notice).dtype
    partial = lighten(model, dtype)
    packed = PackedModel(model).to(device)
    spec = replace(job.spec, pixels=False)
    packs = Packs.join([step.packs for step in islice(steps_from(spec, spec.start(), 8, 1), 8)])
    documents, shortened = _documents(packs, min(job.config.data.seq_len, _MOST_TOKENS[device.type]))

    with emulated(device, dtype), naming_failures(model):
        prepared = prepare(packed, job.config.data.seq_len, dtype, job.config.model.attention)
        for line in prepared.warnings:
            notice(line)
        runner = _Runner(packed.eval(), documents, device, dtype)
        separate = runner.separate()
        differences, control = (_differences(runner.together(boundaries), separate) for boundaries in (True, False))
        speeds, asked = runner.speeds(), job.config.train.share_prefixes
        check = Check(packed, dtype, job.config.data.seq_len)
        unshared = why_not_shared(check, prepared.isolation.tolerance) if asked else "the config says so"
        runner = _Runner(packed.eval(), _branching(documents), device, dtype)
        shared = {} if unshared else _differences(runner.together(True, share=True), runner.separate())
        isolation, pictured = prepared.isolation, {}
        if spec.processor:  # so far, their placeholders have been tokens like any other
            isolation = prepare_images(check, spec.processor.setup, isolation)
            if chosen := _with_images(packs, _MOST_TOKENS[device.type]):
                chosen = with_pixels(chosen, spec.processor)
                runner = _Runner(packed.eval(), _documents_of(chosen), device, dtype, chosen)
                pictured = _differences(runner.together(True), runner.separate())
                pictured["images"] = int(chosen.image_counts.sum())
    limits = TOLERANCES[dtype]
    failures = [
        f"the difference in {name} is {differences[name]:.1e}, over {limits[name]:.0e}"
        for name in limits
        if not differences[name] <= limits[name]
    ]
    failures += [
        f"with {what}, the difference in {name} is {found[name]:.1e}, over {limits[name]:.0e}"
        for what, found in (("shared prefixes", shared), ("images", pictured))
        for name in limits
        if found and not found[name] <= limits[name]
    ]
    if unshared and asked is True:
        failures.append(f"train.share_prefixes is true, but {unshared}")
    # Untrained weights hardly look at their context, so there the control need only stand far above the rounding.
    if not any(control[name] > min(limits[name], 10 * differences[name]) for name in ("logits", "gradient")):
        failures.append("the control, with no boundaries, did not differ, so the comparison proves nothing")
    return {
        "model": job.config.model.name,
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "attention": str(prepared.backend),
        "isolation": str(isolation),
        "isolated_by": prepared.way,
        "lengths": [len(ids) for ids, _ in documents],
        "shortened": shortened,
        "gradient_of": "the first and last layers" if partial else "every weight that trains",
        "tolerances": limits,
        "differences": differences,
        "control": control,
        "shared_prefixes": shared or {"reason": unshared},
        **({"images": pictured} if pictured else {}),
        "tokens_per_s": speeds,
        "failures": failures,
    }


def lighten(model: Any, dtype: torch.dtype) -> bool:
    """So that one GPU holds it. Returns whether only the first and last layers are left with a gradient."""
    layers = layers_of(model)
    partial = sum(each.numel() for each in model.parameters() if each.requires_grad) > _WHOLE_GRADIENT
    if partial:
        watched = {id(each) for layer in (layers[0], layers[-1]) for each in layer.parameters()}
        for each in model.parameters():
            each.requires_grad_(each.requires_grad and id(each) in watched)
    set_precision(model, dtype, lightest=True)
    # Eager attention would keep every layer's scores.
    wrap_layers(model, StepSettings(0, activation_checkpointing=True), None)
    return partial


def _documents(packs: Packs, budget: int) -> tuple[list[Document], bool]:
    """Those of the pack that has the most. To fit the budget they lose their ends, or their prompts' beginnings."""
    order = np.argsort(-np.diff(packs.bounds), kind="stable")
    chosen = packs.take(order[: 1 if len(packs.slice(order[0], order[0] + 1).lengths) > 1 else 3])
    edges, documents = chosen.offsets.tolist(), _documents_of(chosen)
    fitting = int(np.searchsorted(edges, budget, side="right")) - 1
    if fitting >= 2 and (chosen.labels[: edges[fitting]] != IGNORE).any():
        return documents[:fitting], False
    documents = [each for each in documents if (each[1] != IGNORE).any()][:4]
    if len(documents) < 2:
        raise PackingError("Verifying needs two documents that have targets, and the data's first packs have fewer.")
    scale, cut = min(1, budget / sum(len(ids) for ids, _ in documents)), []
    for ids, labels in documents:
        size = max(2, int(len(ids) * scale))
        start = max(0, int((labels != IGNORE).argmax()) - size // 2)
        cut.append((ids[start : start + size], np.append(IGNORE, labels[start + 1 : start + size])))
    return cut, True


def _documents_of(packs: Packs) -> list[Document]:
    return [(packs.ids[a:b], packs.labels[a:b]) for a, b in pairwise(packs.offsets.tolist())]


def _with_images(packs: Packs, budget: int) -> Packs | None:
    """The shortest documents that have images, whole: two, and more if they fit."""
    having = np.flatnonzero(packs.image_counts)
    having = having[np.argsort(packs.lengths[having], kind="stable")]
    having = having[: max(2, int(np.searchsorted(packs.lengths[having].cumsum(), budget, side="right")))]
    return replace(packs, bounds=np.arange(len(packs.lengths) + 1)).take(having) if len(having) else None


def _branching(documents: list[Document]) -> list[Document]:
    """From the ends of the first and the last: the first, a copy, its prefix, and a branch off that."""
    first, last = (ids[-_BRANCH_TOKENS:] for ids, _ in (documents[0], documents[-1]))
    trunk = first[: (len(first) + 1) // 2]
    branch = np.append(trunk, last[len(last) // 2 :])
    return [(ids, np.append(IGNORE, ids[1:])) for ids in (first, branch, trunk, first)]


def _differences(actual: _Pass, expected: _Pass) -> dict[str, float]:
    def norm(tensors: Any) -> float:
        return float(torch.stack([each.norm() for each in tensors]).norm())

    return {
        "logits": relative_difference(actual.logits, expected.logits),
        "largest_logit": (actual.logits - expected.logits).abs().max().item(),
        "loss": abs(actual.loss - expected.loss),
        "gradient": norm(a - b for a, b in zip(actual.gradient, expected.gradient, strict=True))
        / norm(expected.gradient),
    }


class _Runner:
    def __init__(
        self,
        packed: PackedModel,
        documents: list[Document],
        device: torch.device,
        dtype: torch.dtype,
        images: Packs | None = None,
    ) -> None:
        """`images` has the same documents, each as a pack."""
        self.images = images
        self.packed, self.model, self.device, self.dtype = packed, packed.model, device, dtype
        self.ids, self.labels = (np.concatenate(each) for each in zip(*documents, strict=True))
        self.lengths, self.targets = np.array([len(ids) for ids, _ in documents]), int((self.labels != IGNORE).sum())
        self.tensors = [
            [torch.tensor(each, dtype=torch.long, device=device) for each in document] for document in documents
        ]

    def together(self, boundaries: bool, share: bool = False) -> _Pass:
        batch = make_batch(
            self.ids,
            self.labels,
            self.lengths if boundaries else self.lengths.sum(keepdims=True),
            self.device,
            1 / self.targets,
            share=share,
            images=self.images,
        )
        with autocast(self.device, self.dtype), torch.no_grad():
            logits = self.packed(**batch.inputs()).logits[0].cpu()
        logits = logits[PrefixTree.of(self.ids, self.lengths).places] if share else logits
        return self._result([logits], self._backward(lambda: self.packed(batch).total))

    def separate(self) -> _Pass:
        """Plain transformers, with eager attention and its own logits."""
        logits = []

        def loss_of(number: int, ids: Tensor, labels: Tensor) -> Tensor:
            inputs = {"input_ids": ids[None], "use_cache": False}
            if self.images:
                own = self.images.slice(number, number + 1)
                inputs = inputs_alone(self.model, own.ids, own.images_in_order(), self.model.packing_vision.setup)
            output = self.model(**inputs).logits[0]
            logits.append(output.detach().cpu())
            return F.cross_entropy(output[:-1].float(), labels[1:], reduction="sum") / self.targets

        with reference_attention(self.model, self.dtype):
            loss = sum(self._backward(functools.partial(loss_of, i, *e)) for i, e in enumerate(self.tensors))
        return self._result(logits, loss)

    def speeds(self) -> dict[str, float]:
        """Real tokens a second, forward and backward: the pack, and its documents padded to the longest."""
        ids, labels = (
            pad_sequence([each[part] for each in self.tensors], True, fill) for part, fill in ((0, 0), (1, IGNORE))
        )
        mask = pad_sequence([torch.ones_like(each[0]) for each in self.tensors], True)
        batch = make_batch(self.ids, self.labels, self.lengths, self.device)
        rows = max(1, _MOST_TOKENS["cuda"] // ids.shape[1])  # with the padding, all at once might not fit

        def padded(ids: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())

        parts = zip(ids.split(rows), labels.split(rows), mask.split(rows), strict=True)
        ways: dict[str, Any] = {
            "packed": (attention_of(self.model), [lambda: self.packed(batch).total]),
            "padded": (
                "sdpa" if self.model._supports_sdpa else "eager",
                [functools.partial(padded, *each) for each in parts],
            ),
        }
        speeds = {}
        for name, (implementation, passes) in ways.items():
            times: list[float] = []
            while not times or (len(times) < 10 and sum(times) < 3):
                self.packed.zero_grad()
                began = time.perf_counter()
                with using_attention(self.model, implementation):
                    for forward in passes:
                        self._backward(forward)
                times.append(time.perf_counter() - began)
            speeds[name] = len(self.ids) / min(times)
        return speeds

    def _backward(self, forward: Callable[[], Tensor]) -> float:
        with autocast(self.device, self.dtype):
            loss = forward()
        loss.backward()
        return loss.item()

    def _result(self, logits: list[Tensor], loss: float) -> _Pass:
        gradient = [
            torch.zeros_like(each) if each.grad is None else each.grad
            for each in self.packed.parameters()
            if each.requires_grad
        ]
        self.packed.zero_grad(set_to_none=True)
        return _Pass(torch.cat(logits).float(), loss, gradient)


@dataclass(frozen=True)
class _Checked:
    workers: list[dict[str, Any]]
    bytes_per_s: float | None
    host_bytes_per_s: float | None  # in the group that checkpoints use


def check_worker(job: Job, context: WorkerContext, device: torch.device) -> None:
    """The model's own layers and head size, with a few layers of random weights, so that nothing is downloaded."""
    context.emit(Ready())
    dtype = compute_dtype(job.config.model.dtype, device)
    packed = PackedModel(
        Blueprint(
            shallow(job.model.source.load_config()), trust_remote_code=job.model.source.trust_remote_code
        ).skeleton("cpu")
    ).to(device)
    prepared = prepare(packed, job.config.data.seq_len, dtype, job.config.model.attention)
    with writing_to(job.folder):
        (job.folder / f"rank-{dist.get_rank()}").write("a test", durable=True)
    report = {
        "host": socket.gethostname(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "attention": prepared.backend.name,
        "difference": prepared.isolation.difference,
    }
    for line in hardware_notices(device, dtype):
        context.log(line)
    hosts = host_group()
    context.emit(
        _Checked(from_all_ranks(report, hosts), bus_bandwidth(device), bus_bandwidth(torch.device("cpu"), hosts))
    )
    context.emit(Finished())


def shallow(config: Any) -> Any:
    """With its first layers alone: two, or as many as it takes to have each kind."""
    shape = config.get_text_config()
    depth = getattr(shape, "num_hidden_layers", 0)
    kinds = list(getattr(shape, "layer_types", None) or [None] * depth)
    kept = min(max([2, *(kinds.index(each) + 1 for each in kinds)]), depth)
    for key, value in list(vars(shape).items()):
        if isinstance(value, list) and len(value) == depth and ("layer" in key or "types" in key):
            setattr(shape, key, value[:kept])
    for key, value in {"num_hidden_layers": kept, "num_kv_shared_layers": 0}.items():
        with suppress(AttributeError, NotImplementedError):  # some count their list of layers
            if getattr(shape, key):
                setattr(shape, key, value)
    return config
