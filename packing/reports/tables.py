"""The words and tables that the terminal and the page both show."""

from dataclasses import dataclass
from typing import Any

Result = dict[str, Any]
_MOST_STAGES = 6  # the page plots them all
_IMAGES = (
    "Images: documents with {images} of your data's differ by {logits:.1e} in their logits "
    "and {gradient:.1e} in their gradient."
)


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]


def _count(result: Result, name: str, source: str | None = None) -> str:
    """With its error, where it is an estimate."""
    value = (result["sources"][source] if source else result)[name]
    if not result.get("estimated"):
        return f"{value:,}"
    error = (result["errors"]["sources"][source] if source else result["errors"])[name]
    return f"≈ {value:,} ± {error:,}"


def headline(result: Result) -> str:
    details, about = result["details"], "≈ " * result["estimated"]
    kind = (
        "Estimated from a seeded sample; ± covers the true count about 19 times in 20, and --full counts exactly."
        if result["estimated"]
        else "Counted exactly."
    )
    return (
        f"One epoch: {_count(result, 'tokens')} tokens in {_count(result, 'packs')} packs of {result['seq_len']:,}, "
        f"{about}{result['fill']:.2%} full, with {about}{details['documents_per_pack']:.1f} documents in each. That is "
        f"{_count(result, 'steps_per_epoch')} steps of {details['packs_per_step']} packs. {kind} "
        f"A step holds about {result['examples_per_step']:,.0f} examples and {result['tokens_per_step']:,.0f} tokens, "
        f"and draws on {details['files_per_step']['mean']:.0f} of the {details['files_per_step']['files']:,} files."
    )


def account(result: Result, title: str = "Where every row and token goes") -> Table:
    names = ["rows", "skipped_rows", "filtered_rows", "dropped_rows", "truncated_rows", "split_rows"]
    names += ["input_tokens", "truncated_tokens", "dropped_tokens", "tokens", "target_tokens"]
    names += ["images", "image_tokens"] * any(each.get("images") for each in result["sources"].values())
    rows = [[name.replace("_", " "), *(_count(result, name, source) for source in result["sources"])] for name in names]
    omitted = [each.get("omitted", {}) for each in result["sources"].values()]
    for what in dict.fromkeys(what for each in omitted for what in each):
        rows.append([f"rows that lose {what}", *(f"{each.get(what, 0):,}" for each in omitted)])
    return Table(title, ["", *result["sources"]], rows)


def inspected_sources(result: Result) -> list[Result]:
    """Those of training, and then those of evaluation."""
    return [each for part in (result, result.get("eval")) if part for each in part["details"]["sources"].values()]


def inspection(result: Result) -> list[Table]:
    details, about = result["details"], "≈ " * result["estimated"]
    sources, sampled = details["sources"], " (in the sample)" * result["estimated"]
    marks = ("min", "p50", "p90", "p99", "max")
    return [
        Table(
            "Sources",
            ["source", "format", "files", "share of tokens", "passes in an epoch", "passes in the run"],
            [
                [
                    name,
                    source["format"],
                    f"{source['files']:,}",
                    f"{about}{source['share']:.1%}",
                    f"{source['passes']:.2f}",
                    f"≈ {result['run']['passes'][name]:,.2f}",
                ]
                for name, source in sources.items()
            ],
        ),
        *([_stages(result["run"])] if len(result["run"]["shares"]) > 1 else []),
        account(result),
        *([account(result["eval"], "The same for evaluation")] if "eval" in result else []),
        Table(
            f"Document lengths, in tokens{sampled}",
            ["source", "mean", *marks],
            [
                [name, *(f"{source['lengths'][mark]:,.0f}" for mark in ("mean", *marks))]
                for name, source in sources.items()
            ],
        ),
        Table(
            f"Tokens lost under each data.overlong; now {details['overlong']}{sampled}",
            ["source", "rows too long", "split", "truncate", "drop"],
            [
                [
                    name,
                    *(
                        f"{each:.1%}"
                        for each in (source["lengths"]["overlong_rows"], *source["lengths"]["lost_tokens"].values())
                    ),
                ]
                for name, source in sources.items()
            ],
        ),
        Table(
            "Packers, simulated on these lengths",
            ["data.packing", "fill", "documents in a pack", "steps"],
            [
                [
                    row["packer"] + " (now)" * (row["packer"] == result["packing"]),
                    f"{row['fill']:.1%}",
                    f"{row['documents_per_pack']:.1f}",
                    f"≈ {row['steps']:,}",
                ]
                for row in details["packers"]
            ],
        ),
        Table(
            "Other lengths, simulated",
            ["data.seq_len", "fill", "rows too long", "tokens lost"],
            [
                [
                    f"{row['seq_len']:,}" + " (now)" * (row["seq_len"] == result["seq_len"]),
                    *(f"{row[key]:.1%}" for key in ("fill", "overlong_rows", "lost_tokens")),
                ]
                for row in details["seq_lens"]
            ],
        ),
    ]


def _stages(run: Result) -> Table:
    stages = run["shares"][:_MOST_STAGES]
    rows = [[name, *(f"{each['shares'][name]:.1%}" for each in stages)] for name in run["passes"]]
    head = ["source", *(f"from {each['from_tokens']:,}" for each in stages)]
    return Table(f"Shares over the run's ≈ {run['tokens']:,} tokens", head, rows)


def verification(result: Result) -> Table:
    names = {
        "logits": "logits, over their spread",
        "largest_logit": "largest in one logit",
        "loss": "mean loss",
        "gradient": "gradient, over its norm",
    }
    limits = {name: f"{limit:.0e}" for name, limit in result["tolerances"].items()}
    rows = [
        [words, f"{result['differences'][name]:.1e}", limits.get(name, ""), f"{result['control'][name]:.1e}"]
        for name, words in names.items()
    ]
    return Table("Difference from separate documents", ["", "packed", "tolerance", "control: no boundaries"], rows)


def verification_notes(result: Result) -> list[str]:
    speeds = result["tokens_per_s"]
    return [
        f"{result['model']} on {result['device']} in {result['dtype']}. Attention: {result['attention']}.",
        f"Isolation: {result['isolated_by']}.",
        f"Isolation check: {result['isolation']}.",
        f"Shared prefixes: {_shared(result['shared_prefixes'])}.",
        *([_IMAGES.format(**result["images"])] if "images" in result else []),
        f"Documents of {result['lengths']} tokens from your data{', shortened to fit' * result['shortened']}. "
        f"The gradient is of {result['gradient_of']}.",
        f"Speed on them, forward and backward with every layer recomputed: {speeds['packed']:,.0f} tokens/s packed "
        f"and {speeds['padded']:,.0f} padded, {speeds['packed'] / speeds['padded']:.2f}×.",
        f"FAILED: {'; '.join(result['failures'])}." if result["failures"] else "Passed, and the control differs.",
    ]


def _shared(result: Result) -> str:
    if "reason" in result:
        return f"off, since {result['reason']}"
    return "a branching pack differs by {logits:.1e} in its logits and {gradient:.1e} in its gradient".format(**result)


def plan_notes(result: Result) -> list[str]:
    peak, usable, memory = (result[f"{name}_memory_bytes"] / 1e9 for name in ("peak", "usable", "gpu"))
    (slow, fast), (soon, late) = result["tokens_per_s_per_gpu_range"], result["hours_range"]
    fewest = result["fewest_gpus"] or "none. Try train.sequence_parallel, a lower data.seq_len, model.lora or `auto`"
    return [
        f"{result['model']} on {result['gpus']} × {result['gpu']}, in {result['dtype']}. {result['note']}",
        f"{'Fits' if result['fits'] else 'Does NOT fit'}: tensors peak at {peak:,.1f} GB. "
        f"Of a GPU's {memory:.1f} GB they may take {usable:.1f}, which leaves headroom.",
        f"Speed, modelled: {slow:,.0f} to {fast:,.0f} tokens/s a GPU. "
        f"The model's own figure is {result['tokens_per_s_per_gpu']:,.0f}, an MFU of {result['mfu']:.0%}.",
        f"Time, modelled: {_hours(soon)} to {_hours(late)} hours for {result['steps']:,} steps.",
        f"Fewest GPUs that would do: {fewest}.",
        f"Settings: {result['settings_summary']}",
        f"Attention: {result['attention']}",
        f"Isolation: {result['isolated_by']}",
        f"Prefix sharing: {result['prefix_sharing']}. A step computes {result['computed_tokens']:,} of its "
        f"{result['step_tokens']:,} tokens.",
        *(f"Warning: {each}" for each in result["warnings"]),
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def plan(result: Result) -> list[Table]:
    parts = {
        "products": "matrix products",
        "attention": "attention",
        "other_kernels": "other kernels",
        "communication": "waiting for collectives",
        "host": "waiting for the host's launches",
    }
    time, counts = result["time_s"], result["counts"]
    return [
        Table(
            f"Where a step of {result['step_tokens']:,} tokens spends its time, modelled",
            ["", "seconds", "share"],
            [[words, f"{time[name]:.3f}", f"{time[name] / result['step_s']:.0%}"] for name, words in parts.items()],
        ),
        Table(
            "What the slowest rank does in that step, counted",
            ["TFLOP", "GB moved", "GB in collectives", "launches", "host waits"],
            [
                [
                    f"{counts['flops'] / 1e12:,.1f}",
                    *(f"{counts[name] / 1e9:,.1f}" for name in ("bytes", "collective_bytes")),
                    *(f"{counts[name]:,}" for name in ("launches", "host_waits")),
                ]
            ],
        ),
    ]


def run_summary(result: Result) -> str:
    losses = [
        f"{name.replace('_', ' ')} {result[name]:.4f}" for name in ("loss", "eval_loss") if result[name] is not None
    ]
    return ", ".join(
        [
            f"{result['steps']:,} steps",
            f"{result['tokens']:,} tokens",
            *losses,
            f"{result['tokens_per_s']:,.0f} tokens/s",
        ]
    )


def origin(document: Result) -> str:
    row = f"row {document['row']}" if document["row"] >= 0 else f"byte {-1 - document['row']}"
    side = f", {document['side']}" if "side" in document else ""
    return f"{document['source']}: {document['file']}, {row}{side}"


def workers(result: Result) -> Table:
    rows = [
        [str(rank), each["host"], each["device"], each["dtype"], each["attention"], f"{each['difference']:.1e}"]
        for rank, each in enumerate(result["workers"])
    ]
    return Table(
        "The isolation check on each worker", ["rank", "host", "device", "precision", "attention", "difference"], rows
    )


def cluster_note(result: Result) -> str:
    speed, on_cpus = result["all_reduce_bytes_per_s"], result["cpu_all_reduce_bytes_per_s"]
    return f"Passed. Every worker can write to {result['run_dir']}." + (
        f" All-reduce bus bandwidth: {speed / 1e9:.2f} GB/s, and {on_cpus / 1e9:.2f} in the checkpoints' CPU group."
        if speed
        else ""
    )
