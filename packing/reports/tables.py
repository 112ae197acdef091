"""The tables that both the terminal and the pages show, made from the commands' results."""

from dataclasses import dataclass
from typing import Any

Result = dict[str, Any]  # what a command returns, or a part of that

_ACCOUNTED_COUNTS = (
    *("rows", "skipped_rows", "filtered_rows", "dropped_rows", "truncated_rows", "split_rows"),
    *("input_tokens", "truncated_tokens", "dropped_tokens", "tokens", "target_tokens"),
)
_MOST_STAGES = 6  # in the table; the page plots them all


@dataclass(frozen=True)
class Table:
    """Cells of text. The first column is aligned left, and the others right."""

    title: str
    head: list[str]
    rows: list[list[str]]


def format_count(result: Result, name: str, source: str | None = None) -> str:
    """Format one count of an epoch, or of one source in it. An estimate comes with its error."""
    counts = result["sources"][source] if source else result
    if not result.get("estimated"):  # `pack`'s manifest has no such key
        return f"{counts[name]:,}"
    errors = result["errors"]["sources"][source] if source else result["errors"]
    return f"≈ {counts[name]:,} ± {errors[name]:,}"


def account_table(result: Result, title: str = "Where every row and token goes") -> Table:
    """Tabulate each source's counts, from the result of `inspect` or `pack`."""
    sources = result["sources"]
    names = list(_ACCOUNTED_COUNTS)
    if any(counts.get("images") for counts in sources.values()):
        names += ["images", "image_tokens"]
    rows = [[name.replace("_", " "), *(format_count(result, name, source) for source in sources)] for name in names]

    omitted_by_source = [counts.get("omitted", {}) for counts in sources.values()]
    for what in dict.fromkeys(what for omitted in omitted_by_source for what in omitted):
        rows.append([f"rows that lose {what}", *(f"{omitted.get(what, 0):,}" for omitted in omitted_by_source)])
    return Table(title, ["", *sources], rows)


def inspection_tables(result: Result) -> list[Table]:
    tables = [_sources_table(result)]
    if len(result["run"]["shares"]) > 1:
        tables.append(_stages_table(result["run"]))
    if result["groups"]:
        tables.append(_groups_table(result))
    tables.append(account_table(result))
    if "eval" in result:
        tables.append(account_table(result["eval"], "The same for evaluation"))
    return [*tables, _lengths_table(result), _overlong_table(result), _packers_table(result), _seq_lens_table(result)]


def _sources_table(result: Result) -> Table:
    about = "≈ " if result["estimated"] else ""
    rows = [
        [
            name,
            source["format"],
            f"{source['files']:,}",
            f"{about}{source['share']:.1%}",
            f"{source['passes']:.2f}",
            f"≈ {result['run']['passes'][name]:,.2f}",
        ]
        for name, source in result["details"]["sources"].items()
    ]
    head = ["source", "format", "files", "share of tokens", "passes in an epoch", "passes in the run"]
    return Table("Sources", head, rows)


def _groups_table(result: Result) -> Table:
    about = "≈ " if result["estimated"] else ""
    rows = [
        [
            name,
            "prompt" if groups["group_by"] == "auto" else f"column {groups['group_by']}",
            f"{about}{groups['groups']:,}",
            f"{about}{groups['examples_per_group']:.1f}",
            f"{about}{groups['saving']:.2f}×",
        ]
        for name, groups in result["groups"].items()
    ]
    return Table("Groups", ["source", "grouped by", "groups", "examples in a group", "saving"], rows)


def _stages_table(run: Result) -> Table:
    stages = run["shares"][:_MOST_STAGES]
    head = ["source", *(f"from {stage['from_tokens']:,}" for stage in stages)]
    rows = [[name, *(f"{stage['shares'][name]:.1%}" for stage in stages)] for name in run["passes"]]
    return Table(f"Shares over the run's ≈ {run['tokens']:,} tokens", head, rows)


def _lengths_table(result: Result) -> Table:
    statistics = ("mean", "min", "p50", "p90", "p99", "max")
    rows = [
        [name, *(f"{source['lengths'][statistic]:,.0f}" for statistic in statistics)]
        for name, source in result["details"]["sources"].items()
    ]
    return Table(_note_sample("Document lengths, in tokens", result), ["source", *statistics], rows)


def _overlong_table(result: Result) -> Table:
    policies = ("split", "truncate", "drop")
    rows = []
    for name, source in result["details"]["sources"].items():
        lengths = source["lengths"]
        lost = [f"{lengths['lost_tokens'][policy]:.1%}" for policy in policies]
        rows.append([name, f"{lengths['overlong_rows']:.1%}", *lost])
    title = f"Tokens lost under each data.overlong; now {result['details']['overlong']}"
    return Table(_note_sample(title, result), ["source", "rows too long", *policies], rows)


def _packers_table(result: Result) -> Table:
    rows = [
        [
            _note_current(packer["packer"], is_current=packer["packer"] == result["packing"]),
            f"{packer['fill']:.1%}",
            f"{packer['documents_per_pack']:.1f}",
            f"≈ {packer['steps']:,}",
        ]
        for packer in result["details"]["packers"]
    ]
    return Table("Packers, simulated on these lengths", ["data.packing", "fill", "documents in a pack", "steps"], rows)


def _seq_lens_table(result: Result) -> Table:
    rows = [
        [
            _note_current(f"{option['seq_len']:,}", is_current=option["seq_len"] == result["seq_len"]),
            f"{option['fill']:.1%}",
            f"{option['overlong_rows']:.1%}",
            f"{option['lost_tokens']:.1%}",
        ]
        for option in result["details"]["seq_lens"]
    ]
    return Table("Other lengths, simulated", ["data.seq_len", "fill", "rows too long", "tokens lost"], rows)


def _note_sample(title: str, result: Result) -> str:
    return f"{title} (in the sample)" if result["estimated"] else title


def _note_current(setting: str, is_current: bool) -> str:
    return f"{setting} (now)" if is_current else setting


def verification_table(result: Result) -> Table:
    labels = {
        "logits": "logits, over their spread",
        "largest_logit": "largest in one logit",
        "loss": "mean loss",
        "gradient": "gradient, over its norm",
    }
    tolerances = {name: f"{tolerance:.0e}" for name, tolerance in result["tolerances"].items()}  # not all have one
    rows = [
        [label, f"{result['differences'][name]:.1e}", tolerances.get(name, ""), f"{result['control'][name]:.1e}"]
        for name, label in labels.items()
    ]
    return Table("Difference from separate documents", ["", "packed", "tolerance", "control: no boundaries"], rows)


def workers_table(result: Result) -> Table:
    """Tabulate the result of `verify --cluster`."""
    rows = [
        [
            str(rank),
            worker["host"],
            worker["device"],
            worker["dtype"],
            worker["attention"],
            f"{worker['difference']:.1e}",
        ]
        for rank, worker in enumerate(result["workers"])
    ]
    head = ["rank", "host", "device", "precision", "attention", "difference"]
    return Table("The isolation check on each worker", head, rows)


def plan_tables(result: Result) -> list[Table]:
    return [_step_time_table(result), _step_counts_table(result["counts"])]


def _step_time_table(result: Result) -> Table:
    labels = {
        "products": "matmuls",
        "attention": "attention",
        "shared_keys": "gathering and merging shared keys",
        "other_kernels": "other kernels",
        "communication": "waiting for collectives",
        "offload": "waiting for copies to the host and back",
        "host": "waiting for the host's launches",
    }
    if result["prefix_sharing"] != "on":
        del labels["shared_keys"]
    if not result["host_memory_bytes"]:
        del labels["offload"]
    seconds = result["time_s"]
    rows = [
        [label, f"{seconds[name]:.3f}", f"{seconds[name] / result['step_s']:.0%}"] for name, label in labels.items()
    ]
    title = f"Where a step of {result['step_tokens']:,} tokens spends its time, modelled"
    return Table(title, ["", "seconds", "share"], rows)


def _step_counts_table(counts: Result) -> Table:
    cells = {
        "TFLOP": f"{counts['flops'] / 1e12:,.1f}",
        "GB moved": f"{counts['bytes'] / 1e9:,.1f}",
        "GB in collectives": f"{counts['collective_bytes'] / 1e9:,.1f}",
        "launches": f"{counts['launches']:,}",
        "host waits": f"{counts['host_waits']:,}",
    }
    return Table("What the slowest rank does in that step, counted", list(cells), [list(cells.values())])


def scores_table(result: Result) -> Table:
    """Tabulate the figures of `score`, for each source and for all."""
    formats = {"loss": ".4f", "perplexity": ",.2f", "bits_per_byte": ".4f", "mean_reward": ".4f"}
    formats |= {"reward_accuracy": ".1%", "segments": ",", "target_tokens": ","}
    names = [name for name in formats if name in result]
    entries = [(source, figures) for source, figures in result["sources"].items() if "segments" in figures]
    if len(entries) > 1:
        entries.append(("all", result))
    rows = [
        [source, *("none" if figures[name] is None else format(figures[name], formats[name]) for name in names)]
        for source, figures in entries
    ]
    return Table("Scores", ["source", *(name.replace("_", " ") for name in names)], rows)
