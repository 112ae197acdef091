"""`packing train`: checks the job, runs it on Ray Train, and tells the user how it goes."""

from concurrent.futures import wait
from typing import Any

from packing.config_file import ConfigLike, load_config
from packing.console import notice
from packing.data.open_sources import open_sources
from packing.data.pretrained import load_pretrained
from packing.data.spec import make_spec
from packing.errors import PackingError
from packing.progress import Progress
from packing.storage import Location, writing_to
from packing.stream.account import describe_account
from packing.stream.cluster import has_cluster, ray_session
from packing.stream.cursor import Cursor
from packing.stream.feeder import Feed
from packing.train.fit import start_fit
from packing.train.job import Job
from packing.train.mailbox import Finished, Notice, StepDone, start_mailbox
from packing.train.placement import cluster_placement, embedded_placement
from packing.train.result import Result
from packing.train.schedule import limit_reached, make_schedule


def train(config: ConfigLike, *overrides: str) -> Result:
    import ray

    settings = load_config(config, overrides)
    folder = Location.of(settings.run.dir)
    if folder.is_file() or {"metrics.jsonl", "model"} & set(folder.children()):
        raise PackingError(f"run.dir={folder} already holds a run. Delete it, or name another folder.")
    sources = open_sources(settings.data)
    embedded = None if has_cluster() else embedded_placement(settings)
    with ray_session(cpu_trainers=bool(embedded and not embedded.gpu)) as start_ray:
        pretrained = load_pretrained(settings)
        spec = make_spec(settings.data, sources, pretrained)
        schedule = make_schedule(settings.train, spec.plan)
        with writing_to(folder):
            folder.make_folder()
        notice(f"Schedule: {schedule}")
        start_ray(embedded.total_cpus if embedded else 0)
        placement = embedded or cluster_placement(settings)
        node = ray.get_runtime_context().get_node_id()
        feed = Feed(spec, settings.train.packs_per_step, settings.train.epoch_limit, placement.pool, node)
        cursor = _run(Job(settings, pretrained, feed, schedule, placement, folder))
    notice(
        f"Reached {limit_reached(settings.train, cursor)} after {cursor.step:,} steps: {cursor.documents:,} documents, "
        f"{cursor.tokens:,} tokens, {cursor.target_tokens:,} targets, "
        f"packs {cursor.tokens / (cursor.packs * settings.data.seq_len):.2%} full."
    )
    notice(describe_account(spec, cursor.counts))
    notice(f"The model is in {folder / 'model'}")
    return Result(str(folder), str(folder / "model"), cursor.step, cursor.tokens, folder)


def _run(job: Job) -> Cursor:
    import ray

    mailbox = start_mailbox(job.feed.node)
    fit = start_fit(job, mailbox)
    finished, error = None, None
    with Progress() as progress:
        while True:
            over = bool(wait([fit], timeout=0.1).done)
            for event in ray.get(mailbox.collect.remote()):
                if isinstance(event, Notice):
                    notice(event.text)
                elif isinstance(event, StepDone):
                    progress.show(_progress_line(event.record), event.record["step"] / job.schedule.steps)
                elif isinstance(event, Finished):
                    finished = event.cursor
                else:
                    error = error or event
            if over:
                break
    if error:
        raise error
    fit.result()
    assert finished
    return finished


def _progress_line(record: dict[str, Any]) -> str:
    loss = "none" if record["loss"] is None else f"{record['loss']:.4f}"
    return (
        f"step {record['step']}  epoch {record['epoch']}  loss {loss}  {record['tokens_per_s']:,.0f} tokens/s  "
        f"fill {record['fill']:.1%}  data wait {record['data_wait_s']:.2f}s"
    )
