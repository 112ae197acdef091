"""`packing trace`: the documents of one step of a run."""

import os
from dataclasses import replace

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import load_base
from packing.checkpoint.run_folder import RESOLVED, read_metrics
from packing.config.loading import load_config
from packing.core.errors import PackingError
from packing.reports.decode import describe_segments
from packing.reports.pages import Shown
from packing.storage.location import Location
from packing.stream.cursor import Address, Counts, Cursor
from packing.stream.pack.block_packer import steps_from
from packing.stream.version1.branch import plan_of
from packing.training.start import make_job, open_run_sources


class Trace(Shown):
    page = "trace"


def trace(run_dir: str | os.PathLike[str], step: int, *overrides: str) -> Trace:
    """Each line of the metrics says where its step begins, so only those windows are read. Overrides can say where
    the data has moved to.
    """
    folder = Location.of(run_dir)
    if not (folder / RESOLVED).exists():
        raise PackingError(f"{folder} is not a run: it has no {RESOLVED}.")
    line, last = None, 0
    for each in read_metrics(folder):
        last = each["step"]
        if last == step:
            line = each
            break
    if line is None:
        raise PackingError(f"{folder} has no step {step}: it has trained {last:,}.")
    config, latest = load_config(folder / RESOLVED, overrides), checkpoints.newest(folder)
    config = config if latest or "stream_version" in config.data.model_fields_set else config.begun_with(1)
    job = make_job(config, open_run_sources(config, latest), latest)
    spec, (*key, pack, singles) = job.spec, line["cursor"]
    spec = replace(spec, pixels=False)
    address, first = Address.from_json(key, line), job.start.step
    if spec.config.version == 1:
        plan = plan_of(spec)
        first = step if address.epoch < plan.origin.epoch or address.stage >= plan.windows else plan.origin.step
    yielded = (Counts(target_tokens=1),) * len(spec.sources)  # earlier blocks are not read, so none is found wanting
    before = {"": line["consumed_tokens"] - line["tokens"]}
    cursor = Cursor(address, pack, source_tokens=before, counts=yielded, singles=singles)
    replayed = None
    if step > first:
        replayed = next(steps_from(spec, cursor, config.train.packs_per_step, address.epoch + 1), None)
    if replayed is None or replayed.info.digest != line["batch_digest"]:
        hint = f" If it is from before the branch, trace it in {config.run.branch_from}." * bool(config.run.branch_from)
        raise PackingError(f"The data no longer gives the tokens that step {step} was trained on.{hint}")
    documents = describe_segments(spec, load_base(config, latest).tokenizer, replayed.packs, 60)
    for document, (source, file, row) in zip(documents, replayed.packs.origins.tolist(), strict=True):
        document["row"] = spec.sources[source].files[file].row_number(row)
    return Trace(
        {key: line[key] for key in ("step", "epoch", "loss", "grad_norm", "batch_digest")}, documents=documents
    )
