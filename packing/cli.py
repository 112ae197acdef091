"""The `packing` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import functools
import importlib.resources
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import packing
from packing.core.console import bypassing_root_logger, log_error, notice
from packing.core.errors import PackingError
from packing.core.new_files import write_new_files
from packing.planner.gpus import GPUS

app = typer.Typer(
    help="Train language models on packed sequences.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.seq_len=4096.")]
Out = Annotated[str, typer.Option(metavar="DIR", help="A folder or URI to write to.")]
RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page that works offline.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"packing {packing.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    # Declares the options that come before a subcommand.
    pass


@app.command()
def init(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="The config to write.")] = "packing.yaml",
    original: Annotated[
        str | None, typer.Option("--from", metavar="CONFIG", help="An axolotl or LLaMA-Factory config to convert.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="With --from: how many GPUs that config trained on.")
    ] = None,
) -> None:
    """Write a commented starter config, or convert another trainer's."""
    if original is not None:
        from packing.api.port import port_config

        print(port_config(original, file, gpus), flush=True)
        notice(f"Wrote {file}, with this list in its comments. Next, run: packing inspect {file}")
        return
    if gpus:
        raise PackingError("--gpus needs --from.")
    write_new_files({file: importlib.resources.files("packing.config").joinpath("starter.yaml").read_text()})
    notice(f"Wrote {file}. Point data.sources at your data, then run: packing inspect {file}")


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes."""
    result = _load("train")(config, *(overrides or ()))
    if result.stopped_by:
        raise typer.Exit(128 + result.stopped_by)  # as a shell reports a process that this signal ended


@app.command()
def pack(
    config: ConfigFile,
    out: Out,
    overrides: Overrides = None,
    max_tokens: Annotated[float | None, typer.Option(metavar="N", help="Stop after this many, such as 1e9.")] = None,
) -> None:
    """Write one epoch of packs as parquet."""
    _load("pack")(config, *(overrides or ()), out=out, max_tokens=max_tokens)


@app.command()
def score(
    config: ConfigFile,
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A folder or URI for each row's scores.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="With --out: also the K likeliest tokens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model over the data without training: evaluate it, or write each row's scores."""
    result = _run_and_show(lambda: _load("score")(config, *(overrides or ()), out=out, top_k=top_k), as_json)
    if result["stopped_by"]:
        raise typer.Exit(128 + result["stopped_by"])


@app.command()
def export(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run, or one of its checkpoints.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A folder or URI to write to.")] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="For a LoRA run: the adapter alone, not merged.")] = False,
    into_original: Annotated[
        bool, typer.Option("--into-original", help="For a QLoRA run: merge into the base's unquantized weights.")
    ] = False,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the hub, with a card.")] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: let anyone see it.")] = False,
) -> None:
    """Turn a checkpoint into a folder for from_pretrained."""
    _load("export")(
        run_dir, out=out, dtype=dtype, adapter=adapter, into_original=into_original, push=push, public=public
    )


@app.command()
def chat(
    model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A run, a checkpoint, an export, an adapter or a hub id.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as model.trust_remote_code=true.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this, and end. A - stands for all of standard input.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template, and continue the text.")] = False,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens of an answer.")] = 1024,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy. By default the model's generation config decides.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63, help="Repeat the same answers.")] = None,
) -> None:
    """Talk to a model in the terminal. From a pipe, each line is a message."""
    from packing.chat import terminal

    terminal.chat(
        model,
        overrides or (),
        prompt=prompt,
        system=system,
        raw=raw,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
    )


@app.command()
def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    html: Html = None,
    full: Annotated[bool, typer.Option("--full", help="Count a large corpus exactly, not from a sample.")] = False,
    row: Annotated[str | None, typer.Option(metavar="SOURCE:N", help="Show only this row, with its targets.")] = None,
) -> None:
    """Show what the config does to its data. Needs no weights and no cluster."""
    _run_and_show(lambda: _load("inspect")(config, *(overrides or ()), full=full, html=html, row=row), as_json)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(GPUS)}.")] = "H100",
    gpus: Annotated[int | None, typer.Option(metavar="N", help="How many. By default train.workers, or 1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Model a run's memory, speed and settings. Needs no GPU and no weights."""
    _run_and_show(lambda: _load("plan")(config, *(overrides or ()), gpu=gpu, gpus=gpus), as_json)


@app.command()
def verify(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    cluster: Annotated[bool, typer.Option("--cluster", help="Instead, check every worker of the cluster.")] = False,
) -> None:
    """Compare packed with separate documents, on your own model and data."""
    _load("verify")
    from packing.api.verify import measure

    # `packing.verify` raises if the comparison fails. `measure` returns the figures, so that they can be shown.
    check = functools.partial(packing.verify, cluster=True) if cluster else measure
    result = _run_and_show(lambda: check(config, *(overrides or ())), as_json)
    if result["failures"]:
        raise typer.Exit(1)


@app.command()
def trace(
    run_dir: RunDir,
    step: Annotated[int, typer.Argument(help="The step's number, from 1.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents of one step, with their files and rows."""
    _run_and_show(lambda: _load("trace")(run_dir, step, *(overrides or ())), as_json)


@app.command()
def report(run_dir: RunDir, as_json: AsJson = False, html: Html = None) -> None:
    """Say whether a run's data kept up. With --html, plot the run."""
    _run_and_show(lambda: packing.report(run_dir, html=html), as_json)


def _load(name: str) -> Any:
    """Import a function of the API. That takes seconds, in which a terminal shows that the command is alive."""
    if sys.stderr.isatty():
        notice("Loading the libraries...")
    return getattr(packing, name)


def _run_and_show(command: Callable[[], Any], as_json: bool) -> Any:
    """Call a function that returns a report, write the report to standard output, and return it."""
    with redirect_stdout(sys.stderr):  # what a user's row function prints must not end up in the JSON
        result = command()
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        from packing.reports.terminal import show

        show(result.page, result)
    return result


def _quieten_libraries() -> None:
    """Keep other libraries' warnings off the terminal, and their progress bars out of log files."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # transformers imports torchao if it is installed, and that import writes warnings to both of these loggers.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A `PackingError` is shown as its message alone, with exit status 1."""
    _quieten_libraries()
    # Reports quote the user's data, which the terminal's encoding may not cover.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with bypassing_root_logger():
        try:
            app(arguments, prog_name="packing")
        except PackingError as error:
            log_error(str(error))
            sys.exit(1)
