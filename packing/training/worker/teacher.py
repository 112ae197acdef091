"""From a job's teacher to the engine's: its structure, its weights, and its checks."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from packing.engine.distributed.layout import ParallelLayout
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import build
from packing.engine.loading.initial_weights import InitialWeights, LazyModel, SpecialTokens
from packing.engine.settings import EngineSettings
from packing.engine.teacher import Teacher, teacher_layout, teacher_settings
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.counting import count_parameters
from packing.tokenization.downloads import ADAPTER_FILES, download_files
from packing.training.job.job import JobTeacher
from packing.training.job.teacher import naming_the_teacher
from packing.training.worker.network import first_on_each_node
from packing.training.worker.settings import make_blueprint


def teacher_blueprint(teacher: JobTeacher | None, has_images: bool) -> Blueprint | None:
    if teacher is None:
        return None
    adapter = Adapter(**teacher.adapter) if teacher.adapter else None
    return make_blueprint(teacher.config, teacher.source, teacher.vocab_size, teacher.new_tokens, adapter, has_images)


def start_teacher(
    teacher: JobTeacher,
    student_settings: EngineSettings,
    student_layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
    *,
    nodes: list[str] | None,
    log: Callable[[str], Any],
) -> Teacher:
    """Load the teacher as a student is loaded, and check it. Every rank calls it.

    `nodes` has each rank's node. It is None if there is no process group.
    """
    settings = teacher_settings(student_settings)
    layout = teacher_layout(student_layout)
    blueprint = teacher_blueprint(teacher, has_images=bool(settings.images))
    assert blueprint
    downloading: Callable[[], AbstractContextManager[Any]] = nullcontext
    if nodes and not os.path.isabs(teacher.source.name):
        downloading = functools.partial(first_on_each_node, nodes)
    adapter_folder = teacher.config.lora.init_from if teacher.config.lora else None
    if adapter_folder:
        download_files(adapter_folder, revision=None, names=ADAPTER_FILES)
    tokens = SpecialTokens(added={}, used=(), new=teacher.new_tokens, stop=())
    weights = InitialWeights(blueprint, tokens, seed=0, adapter_folder=adapter_folder)

    with naming_the_teacher():
        built = build(LazyModel(weights, log, device), settings, layout, device, dtype, downloading)
        log("Checking the teacher...")
        started = Teacher.start(built.packed, settings, layout, dtype)
    prepared = started.checked.prepared
    size = count_parameters(built.packed.model).total
    placement = "sharded" if settings.sharded else "whole on each worker"
    log(f"Teacher: {size:,} frozen weights, {placement}. Attention: {prepared.backend}. Isolation: {prepared.way}")
    for line in prepared.warnings:
        log(line)
    log(f"Isolation check of the teacher passed: {prepared.isolation}")
    return started
