"""`packing verify`: the user's own model, back end, precision and data, as a pack and as separate documents."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from packing.core.console import notice
from packing.core.tokens import Packs
from packing.engine.allocator import use_expandable_segments
from packing.engine.checks.model import CheckedModel
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.loading.build import set_precision
from packing.model.devices import emulated
from packing.model.isolation.check import IsolationCheck
from packing.model.isolation.prepare import naming_failures, prepare
from packing.model.isolation.sharing import why_not_shared
from packing.model.isolation.vision_check import prepare_images
from packing.model.packed import PackedModel
from packing.model.structure import frozen_bytes, layers_of
from packing.stream.local import steps_from
from packing.training.job.job import Job
from packing.training.verification.passes import PassRunner
from packing.training.verification.samples import choose_image_sample, choose_text_sample, make_branching_pack
from packing.training.worker.precision import choose_precision
from packing.training.worker.settings import engine_settings, initial_weights
from packing.training.worker.teacher import start_teacher, teacher_blueprint

# Logits: over their spread. Loss: absolute, of the mean. Gradient: over its norm.
TOLERANCES = {
    torch.float32: {"logits": 1e-3, "loss": 1e-4, "gradient": 1e-3},
    torch.bfloat16: {"logits": 1e-1, "loss": 3e-2, "gradient": 2e-1},
}
_MOST_TOKENS = {"cuda": 4096, "cpu": 512}  # in a compared pack
_MOST_TRAINED_WEIGHTS = 2e9  # with more, two whole gradients would not fit on one device
_MOST_SHARE_FOR_TEACHER = 0.7  # of a GPU's free memory, for its weights
_STEPS_READ = 8
_PACKS_PER_STEP = 8

Differences = dict[str, float]  # by name, as in `TOLERANCES`


def compare_with_separate(job: Job) -> dict[str, Any]:
    """Run all comparisons in this process, and return the fields of `verify`'s page. `failures` lists what failed."""
    config = job.config
    seq_len = config.data.seq_len
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    use_expandable_segments(device)
    model = initial_weights(job).load(notice).model
    precision = choose_precision(
        config.model.dtype,
        device,
        lambda: model,
        notice,
        seq_len=config.data.seq_len,
        from_scratch=config.model.from_scratch,
    )
    dtype = precision.dtype
    teacher_check = _check_teacher(job, device, dtype)
    only_outer_layers = fit_on_one_device(model, dtype)
    packed = PackedModel(model).to(device)
    packs = _read_first_packs(job)
    sample = choose_text_sample(packs, min(seq_len, _MOST_TOKENS[device.type]))

    with emulated(device, dtype), naming_failures(model):
        prepared = prepare(packed, seq_len, dtype, attention=config.model.attention)
        for line in prepared.warnings:
            notice(line)
        runner = PassRunner(packed, CheckedModel(prepared), device, dtype)
        differences, control = _compare_with_control(runner, sample.pack)
        speeds = runner.measure_speeds(sample.pack)

        check = IsolationCheck(packed, dtype, seq_len)
        not_shared: str | None = "the config says so"
        if config.train.share_prefixes:
            not_shared = why_not_shared(check, prepared.isolation.tolerance)
        with_sharing: Differences = {}
        if not not_shared:
            sharing_runner = PassRunner(packed, CheckedModel(prepared, shares_prefixes=True), device, dtype)
            with_sharing = sharing_runner.compare(make_branching_pack(sample.pack))

        # So far, the images' placeholders have been tokens like any other.
        isolation = prepared.isolation
        with_images: Differences = {}
        if processor := job.spec.processor:
            isolation = prepare_images(check, processor.setup, isolation)
            if image_pack := choose_image_sample(packs, _MOST_TOKENS[device.type], processor):
                with_images = runner.compare(image_pack)
                with_images["images"] = int(image_pack.image_counts.sum())

    tolerances = TOLERANCES[dtype]
    failures = _exceeded_tolerances(differences, tolerances)
    if with_sharing:
        failures += [f"with shared prefixes, {failure}" for failure in _exceeded_tolerances(with_sharing, tolerances)]
    if with_images:
        failures += [f"with images, {failure}" for failure in _exceeded_tolerances(with_images, tolerances)]
    if not_shared and config.train.share_prefixes is True:
        failures.append(f"train.share_prefixes is true, but {not_shared}")
    if not _control_differs(control, differences, tolerances):
        failures.append("the control, with no boundaries, did not differ, so the comparison proves nothing")

    page: dict[str, Any] = {
        "model": config.model.name,
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "attention": str(prepared.backend),
        "isolation": str(isolation),
        "isolated_by": prepared.way,
        "lengths": sample.pack.lengths.tolist(),
        "shortened": sample.shortened,
        "gradient_of": "the first and last layers" if only_outer_layers else "every weight that trains",
        "tolerances": tolerances,
        "differences": differences,
        "control": control,
        "shared_prefixes": {"reason": not_shared} if not_shared else with_sharing,
    }
    if teacher_check:
        page["teacher"] = teacher_check
    if with_images:
        page["images"] = with_images
    return page | {"tokens_per_s": speeds, "failures": failures}


def fit_on_one_device(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Make the model light enough for one GPU. Return whether only the first and last layers still train."""
    trained_weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    only_outer_layers = trained_weights > _MOST_TRAINED_WEIGHTS
    if only_outer_layers:
        layers = layers_of(model)
        outer_weights = {id(weight) for layer in (layers[0], layers[-1]) for weight in layer.parameters()}
        for weight in model.parameters():
            if id(weight) not in outer_weights:
                weight.requires_grad_(False)
    set_precision(model, dtype, lightest=True)
    return only_outer_layers


def _check_teacher(job: Job, device: torch.device, dtype: torch.dtype) -> str | None:
    """Put any teacher through the checks that start a run, alone on the device, and say what they found."""
    blueprint = teacher_blueprint(job.teacher, has_images=bool(job.images))
    if not (job.teacher and blueprint):
        return None
    weight_bytes = frozen_bytes(blueprint.skeleton(), dtype)
    if device.type == "cuda" and weight_bytes > _MOST_SHARE_FOR_TEACHER * torch.cuda.mem_get_info(device)[0]:
        return "not checked here, since it does not fit one GPU. A run checks it before step 1"
    asked = engine_settings(job.config, job.spec.remarks.shared, job.images)
    settings = asked.untuned().updated(sharding="ddp")
    with emulated(device, dtype):
        teacher = start_teacher(job.teacher, settings, ParallelLayout(), device, dtype, nodes=None, log=lambda _: None)
    return str(teacher.checked.prepared.isolation)


def _read_first_packs(job: Job) -> Packs:
    """Return the packs of the stream's first steps. Their images are not decoded."""
    spec = replace(job.spec, pixels=False)
    steps = steps_from(spec, spec.start(), _PACKS_PER_STEP, 1)
    return Packs.join([step.packs for step in islice(steps, _STEPS_READ)])


def _compare_with_control(runner: PassRunner, pack: Packs) -> tuple[Differences, Differences]:
    """Return how far the separate documents are from the pack, and from the control: the pack with no boundaries."""
    separate = runner.run_separately(pack)
    without_boundaries = Packs.of(pack.ids, pack.labels, np.array([len(pack.ids)]))
    differences = runner.run_packed(pack).differences_from(separate)
    control = runner.run_packed(without_boundaries).differences_from(separate)
    return differences, control


def _exceeded_tolerances(differences: Differences, tolerances: Differences) -> list[str]:
    return [
        f"the difference in {name} is {differences[name]:.1e}, over {tolerance:.0e}"
        for name, tolerance in tolerances.items()
        if not differences[name] <= tolerance  # NaN fails too
    ]


def _control_differs(control: Differences, differences: Differences, tolerances: Differences) -> bool:
    """Whether the comparison would have shown a leak.

    Untrained weights hardly look at their context, so the control need only stand far above the rounding.
    """
    return any(control[name] > min(tolerances[name], 10 * differences[name]) for name in ("logits", "gradient"))
