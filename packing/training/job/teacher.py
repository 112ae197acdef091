"""Finding the objective's teacher on the driver, and refusing one that does not fit, before any GPU is taken."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.config.model import ModelConfig
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.console import warn
from packing.core.errors import PackingError
from packing.exporting.named_model import folder_without_weights, names_checkpoint, resolve_model
from packing.model.weights.saved_adapter import digest_adapter
from packing.objectives import make_objective
from packing.storage.location import Location
from packing.storage.scratch import temporary_folder
from packing.tokenization.pretrained import Pretrained, load_pretrained
from packing.tokenization.processor import Processor, load_processor, takes_images
from packing.training.job.job import JobTeacher
from packing.training.job.lora import choose_adapter

KEY = "train.teacher"
_EXPORT = ".teacher"  # in the run's folder: a teacher that was named as a checkpoint, as a model that workers can load


def find_teacher(
    config: Config,
    student: Pretrained,
    processor: Processor | None,
    *,
    latest: Checkpoint | None = None,
    for_workers: bool = False,
) -> JobTeacher | None:
    """Describe the teacher that the objective names, or return None if it names none.

    `processor` is the student's, if the data has images. `latest` is the checkpoint that the run resumes from.
    Only `for_workers` may anything be written to the run's folder.
    """
    name = _teacher_name(config)
    if not name:
        return None
    named = ModelConfig(name=name, trust_remote_code=config.model.trust_remote_code, module=config.model.module)
    model = resolve_model(named, _export_folder(config, for_workers), KEY)
    if not model.tokenizer and _lacks_tokenizer(model.name):
        warn(f"{KEY}: {model.name} has no tokenizer, so it is taken to have that of model.name.")
        model = model.model_copy(update={"tokenizer": student.tokenizer.name_or_path})

    earlier = latest.record.losses.teacher if latest else None
    commit = earlier.revision if earlier and earlier.name == model.name else None  # a hub model stays as it was
    data = config.data.model_copy(update={"chat_template": None})
    as_a_model = config.model_copy(update={"model": model, "data": data, "train": TrainConfig()})
    with naming_the_teacher():
        pretrained = load_pretrained(as_a_model, commit)
        adapter = choose_adapter(as_a_model)
    if pretrained.source.is_reward_model():
        raise PackingError(f"{KEY}: {name} is a reward model, which predicts no tokens.")
    if adapter:
        pretrained = pretrained.with_rows_for_all_tokens()
    _refuse_other_tokens(name, pretrained, student)
    if processor:
        _refuse_other_images(name, pretrained, processor, config)

    teacher = JobTeacher(
        config=model,
        source=pretrained.source,
        digest=pretrained.source.digest(),
        adapter=asdict(adapter) if adapter else None,
        adapter_digest=digest_adapter(model.lora.init_from) if model.lora and model.lora.init_from else None,
        vocab_size=pretrained.vocab_size,
        new_tokens=pretrained.new_tokens,
    )
    if latest and earlier and not earlier.is_same_model(teacher.record()):
        raise PackingError(
            f"The run in {latest.run_folder} cannot resume, because {KEY}, {name}, is not the model that it began "
            "with. Name that model, or its very checkpoint. To change the teacher on purpose, give another run.dir "
            f"and set run.branch_from={latest.run_folder}."
        )
    return teacher


def check_teacher(config: Config, student: Pretrained, processor: Processor | None) -> None:
    """Refuse a teacher that does not fit, as `find_teacher` does, but without exporting a checkpoint's weights."""
    name = config.train.objective_options.get("teacher")
    if name and names_checkpoint(name):
        folder = folder_without_weights(checkpoints.named(name, KEY, by_content=False))
        config = config.model_copy(update={"train": config.train.model_copy(update={"teacher": folder.path})})
    find_teacher(config, student, processor)


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Have the errors of code that loads or checks any model say that this one is the teacher."""
    try:
        yield
    except PackingError as error:
        if type(error) is not PackingError:  # such as an outage, which its caller knows by its class
            raise
        message = str(error).removeprefix("model.name: ").partition(" To start from random weights")[0]
        raise PackingError(f"{KEY}: {message}") from error


def _teacher_name(config: Config) -> str | None:
    train = config.train
    if not train.objective_options:  # so a user's function, which has none, need not be loaded
        return None
    train = config.with_code_loaded().train if ":" in str(train.objective) else train
    return make_objective(train.objective, train.objective_options).teacher_name


def _export_folder(config: Config, for_workers: bool) -> Path:
    """Return where a teacher may be exported to. If the run's folder is on a disk, all nodes see it."""
    run_folder = Location.of(config.run.dir)
    if not (for_workers and run_folder.is_local):
        return Path(temporary_folder(), f"teacher-{uuid.uuid4().hex[:8]}")
    return Path((run_folder / _EXPORT).path)


def _lacks_tokenizer(name: str) -> bool:
    folder = os.path.expanduser(name)
    return os.path.isdir(folder) and not any("token" in file or "vocab" in file for file in os.listdir(folder))


def _refuse_other_tokens(name: str, teacher: Pretrained, student: Pretrained) -> None:
    """Every id must stand for the same token in both. The sizes of the embeddings do not matter beyond those."""
    ours = {token_id: token for token, token_id in student.tokenizer.get_vocab().items()}
    theirs = {token_id: token for token, token_id in teacher.tokenizer.get_vocab().items()}
    differing = sorted(token_id for token_id in ours | theirs if ours.get(token_id) != theirs.get(token_id))
    if differing:
        first = differing[0]
        message = (
            f"{KEY}: {name} has another tokenizer than model.name, so their predictions cannot be compared. "
            f"{len(differing):,} ids differ: {first} is {_shown(theirs.get(first))} to the teacher, and "
            f"{_shown(ours.get(first))} to the student."
        )
        if set(differing) <= set(student.new_tokens):
            message += (
                " model.add_tokens, model.add_plain_tokens or data.chat_template has added them, and the teacher has "
                "never seen them. Leave that key out, or first fine-tune the teacher with it."
            )
        elif set(differing) <= set(teacher.tokenizer.added_tokens_decoder) and max(theirs) < student.vocab_size:
            message += f" Only added tokens differ, so model.tokenizer={teacher.tokenizer.name_or_path} would do."
        raise PackingError(message)
    needed_rows = min(max(ours) + 1, student.vocab_size)
    if teacher.vocab_size < needed_rows:
        raise PackingError(
            f"{KEY}: {name} has embeddings for {teacher.vocab_size:,} tokens, and the tokenizer has {needed_rows:,}."
        )


def _shown(token: str | None) -> str:
    return "no token" if token is None else repr(token)


def _refuse_other_images(name: str, teacher: Pretrained, processor: Processor, config: Config) -> None:
    """The teacher gets the student's pixels and placeholders, so its own processor must make the same."""
    if not takes_images(teacher.config):
        raise PackingError(f"{KEY}: the data has images, and {name} takes none.")
    with naming_the_teacher():
        theirs = load_processor(teacher, config.data.processor_kwargs)
    scales_alike = np.array_equal(theirs.setup.scale, processor.setup.scale)
    if theirs.digest != processor.digest or not (
        scales_alike and np.array_equal(theirs.setup.shift, processor.setup.shift)
    ):
        raise PackingError(f"{KEY}: the data has images, and {name} prepares them in another way than model.name.")
