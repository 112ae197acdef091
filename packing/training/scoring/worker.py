"""What each worker of `score` runs: load the model without anything that training needs, and score the steps."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import islice, pairwise
from typing import Any

import torch
import torch.distributed as dist

from packing.core.errors import PackingError
from packing.core.mismatched import Answer, after_prompts, answers_as_columns, carried_answers
from packing.core.segments import SegmentTable
from packing.core.tokens import IGNORE
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.build import build
from packing.engine.loading.initial_weights import LazyModel
from packing.model.agreement import gather_from_ranks
from packing.model.devices import compute_dtype
from packing.model.failures import is_out_of_gpu_memory
from packing.model.heads.base import Head
from packing.model.heads.cross_entropy import LogProbs
from packing.model.heads.score import Score
from packing.model.heads.top_k import TopK
from packing.planner.forward_only import tune_forward_only
from packing.storage.retries import report_outages_to, trust_all_stores
from packing.stream.batching.steps import RankStep
from packing.training.job.scoring import ScoringJob
from packing.training.scoring.output import Output
from packing.training.scoring.progress import ScoreProgress, read_progress
from packing.training.scoring.table import TOKEN_LOG_PROBS, with_scores
from packing.training.worker.context import (
    CHECKING_ISOLATION,
    COLLECTIVE_TIMEOUT,
    Advanced,
    Finished,
    Ready,
    Saved,
    WorkerContext,
)
from packing.training.worker.network import first_on_each_node, host_group
from packing.training.worker.settings import engine_settings, initial_weights

_OUT_OF_MEMORY = (
    "Scoring ran out of GPU memory. Set train.sharding=fsdp with more GPUs, or lower train.forward_tokens or "
    "data.seq_len. The same command then resumes, unless data.seq_len has changed."
)


def run(job: ScoringJob, context: WorkerContext, device: torch.device) -> None:
    """Go on from the saved progress, until every row is scored or the driver asks for a stop."""
    trust_all_stores()
    report_outages_to(lambda text: context.log(f"Warning: {text}"), context.heartbeat)
    progress = gather_from_ranks(read_progress(job.progress_folder) if dist.get_rank() == 0 else None)[0]
    assert progress
    if not progress.is_finished:
        try:
            engine = _start_engine(job, context, device)
            # Packs stay whole unless regrouping saves prefixes, so that even rounding does not depend on the workers.
            batching = engine.settings.batching(share=engine.sharing, routed=True)
            with closing(context.steps(job.spec, progress.cursor, 1, batching, engine.layout)) as steps:
                _score_steps(job, context, engine, steps, progress)
        except Exception as error:
            if is_out_of_gpu_memory(error):
                raise PackingError(_OUT_OF_MEMORY) from None
            raise
    context.emit(Finished())


def _start_engine(job: ScoringJob, context: WorkerContext, device: torch.device) -> Engine:
    dtype = compute_dtype(job.config.model.dtype, device)
    lazy_model = LazyModel(initial_weights(job), context.log, device)
    nodes = gather_from_ranks(context.node_id)
    downloading: Any = functools.partial(first_on_each_node, nodes)
    if os.path.isabs(job.model.source.name):
        downloading = nullcontext

    asked = engine_settings(job.config, job.spec.remarks.shared, job.images, job.spec.limits)
    with downloading():
        skeleton = lazy_model.weights.blueprint.skeleton()
    settings = tune_forward_only(skeleton, asked, dtype, device)
    layout = ParallelLayout.of(settings, device)
    for group in layout.groups():
        group.set_timeout(COLLECTIVE_TIMEOUT)  # they do not inherit the default group's

    packed = build(lazy_model, settings, layout, device, dtype, downloading).packed
    packed.switch_off_dropout()  # before the checks, since dropout rules out some kernels, and sharing
    packed.router_coefficient = 0  # with no auxiliary loss, nothing depends on how tokens are batched
    context.log(CHECKING_ISOLATION)
    engine = Engine.start(packed, settings, layout, device, dtype, heartbeat=context.heartbeat, log=context.log)

    weights = "a shard of the model" if settings.sharded else "the whole model"
    precision = str(dtype).removeprefix("torch.")
    context.log(f"Workers: {len(nodes)} on {device.type}, computing in {precision}, each with {weights}")
    prepared = engine.checked.prepared
    context.log(f"Attention: {prepared.backend}")
    for line in prepared.warnings:
        context.log(line)
    context.log(f"Isolation check passed: {prepared.isolation}")
    if engine.sharing:
        context.log("Prefix sharing: on.")
    elif engine.checked.why_not_shared:
        context.log(f"Prefix sharing: off, since {engine.checked.why_not_shared}.")
    return engine


def _score_steps(
    job: ScoringJob, context: WorkerContext, engine: Engine, steps: Iterable[RankStep], progress: ScoreProgress
) -> None:
    """The first rank gathers each step's scores, and writes them in the background while the next is computed."""
    head = _choose_head(job)
    hosts = host_group()
    output = Output(job, progress) if engine.layout.rank == 0 else None
    tokens = sum(counts.tokens for counts in progress.cursor.counts)
    context.emit(Ready())

    with ThreadPoolExecutor(1) as writer:
        writing: Future[bool] | None = None
        for work in steps:
            by_rank: list[Any] | None = [None] * engine.layout.ranks if output else None
            scored = _score(engine, head, work, with_mismatched=bool(job.spec.reading.mismatched_sources))
            dist.gather_object(scored, by_rank, dst=0, group=hosts)
            if writing and writing.result():
                context.emit(Saved())
            if output and by_rank:
                writing = writer.submit(output.add, [part for parts in by_rank for part in parts], work.info.cursor)
            tokens += work.info.tokens
            context.emit(Advanced(f"{tokens:,} tokens scored", tokens / max(job.spec.epoch.tokens, tokens)))
            if any(gather_from_ranks(context.wants_stop(), hosts)):
                break
        if writing:
            writing.result()
    dist.barrier(hosts)  # no worker ends before the last block is written


def _choose_head(job: ScoringJob) -> Head:
    if job.gives_rewards:
        return Score()
    return TopK(job.top_k) if job.top_k else LogProbs()


def _score(engine: Engine, head: Head, work: RankStep, with_mismatched: bool) -> list[SegmentTable]:
    """Return this rank's micro-batches with their scores. Of the ranks that share a sequence, only the first does."""
    tables = _scored_tables(engine, head, work)
    if with_mismatched:
        tables = _with_mismatched_scores(engine, work, tables)
    return [] if engine.layout.rank % engine.layout.sequence_ranks else tables


def _scored_tables(engine: Engine, head: Head, work: RankStep) -> list[SegmentTable]:
    pairs = zip(work.micro_batches, engine.log_probs(work, head=head), strict=True)
    return [with_scores(packs, head, values.float().cpu().numpy()) for packs, values in pairs]


def _with_mismatched_scores(engine: Engine, work: RankStep, tables: list[SegmentTable]) -> list[SegmentTable]:
    """Score the mismatched answers that the segments carry, and give them back as cut, with their scores."""
    answers = carried_answers(tables)
    packs = after_prompts(work.micro_batches, answers, engine.settings.seq_len)
    for scored in _scored_tables(engine, LogProbs(), engine.micro_batcher.divide(packs, work.info)):
        for number, (start, stop) in zip(scored.origins["row"].tolist(), pairwise(scored.offsets), strict=True):
            in_answer = slice(start + (scored.labels[start:stop] != IGNORE).argmax(), stop)
            log_probs = scored.columns[TOKEN_LOG_PROBS][in_answer]
            answers[number] = Answer(scored.ids[in_answer], scored.labels[in_answer], log_probs)
    remaining = iter(answers)
    return [table.with_columns(answers_as_columns(list(islice(remaining, len(table.lengths))))) for table in tables]
