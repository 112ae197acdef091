"""The sentences that both the terminal and the pages show, made from the commands' results."""

from packing.reports.tables import Result, format_count


def describe_origin(document: Result) -> str:
    """Say which source, file and row a document comes from."""
    # A file that is read from its middle has no row numbers, so its rows have -1 minus their byte offset.
    row = document["row"]
    place = f"row {row}" if row >= 0 else f"byte {-1 - row}"
    text = f"{document['source']}: {document['file']}, {place}"
    if "side" in document:
        text += f", {document['side']}"
    return text


def inspected_sources(result: Result) -> list[Result]:
    """List the details of `inspect`'s sources: those of training, and then those of evaluation."""
    sources = list(result["details"]["sources"].values())
    if "eval" in result:
        sources += result["eval"]["details"]["sources"].values()
    return sources


def summarise_epoch(result: Result) -> str:
    """Write the headline of `inspect`."""
    details = result["details"]
    files = details["files_per_step"]
    if result["estimated"]:
        about = "≈ "
        method = (
            "Estimated from a seeded sample; ± covers the true count about 19 times in 20, and --full counts exactly."
        )
    else:
        about = ""
        method = "Counted exactly."
    packs = "pack" if details["packs_per_step"] == 1 else "packs"
    draws_on = f", and draws on {files['mean']:.0f} of the {files['files']:,} files" if files["files"] > 1 else ""
    return (
        f"One epoch: {format_count(result, 'tokens')} tokens in {format_count(result, 'packs')} packs of "
        f"{result['seq_len']:,}, {about}{result['fill']:.2%} full, with {about}{details['documents_per_pack']:.1f} "
        f"documents in each. That is {format_count(result, 'steps_per_epoch')} steps of {details['packs_per_step']} "
        f"{packs}. {method} "
        f"A step holds about {result['examples_per_step']:,.0f} examples and {result['tokens_per_step']:,.0f} tokens"
        f"{draws_on}."
    )


def describe_verification(result: Result) -> list[str]:
    """Write the lines that follow the table of `verify`."""
    lines = [
        f"{result['model']} on {result['device']} in {result['dtype']}. Attention: {result['attention']}.",
        f"Isolation: {result['isolated_by']}.",
        f"Isolation check: {result['isolation']}.",
    ]

    if "teacher" in result:
        lines.append(f"Isolation check of the teacher: {result['teacher']}.")

    sharing = result["shared_prefixes"]
    if "reason" in sharing:
        lines.append(f"Shared prefixes: off, since {sharing['reason']}.")
    else:
        lines.append(
            f"Shared prefixes: a branching pack differs by {sharing['logits']:.1e} in its logits "
            f"and {sharing['gradient']:.1e} in its gradient."
        )

    if "images" in result:
        images = result["images"]
        lines.append(
            f"Images: documents with {images['images']} of your data's differ by {images['logits']:.1e} in their "
            f"logits and {images['gradient']:.1e} in their gradient."
        )

    shortened = ", shortened to fit" if result["shortened"] else ""
    lines.append(
        f"Documents of {result['lengths']} tokens from your data{shortened}. "
        f"The gradient is of {result['gradient_of']}."
    )

    packed_speed = result["tokens_per_s"]["packed"]
    padded_speed = result["tokens_per_s"]["padded"]
    lines.append(
        f"Speed on them, forward and backward with every layer recomputed: {packed_speed:,.0f} tokens/s packed "
        f"and {padded_speed:,.0f} padded, {packed_speed / padded_speed:.2f}×."
    )

    if result["failures"]:
        lines.append(f"FAILED: {'; '.join(result['failures'])}.")
    else:
        lines.append("Passed, and the control differs.")
    return lines


def describe_cluster_check(result: Result) -> str:
    """Write the line that follows the table of `verify --cluster`."""
    text = f"Passed. Every worker can write to {result['run_dir']}."
    bandwidth = result["all_reduce_bytes_per_s"]
    if bandwidth:  # a lone worker has none
        cpu_bandwidth = result["cpu_all_reduce_bytes_per_s"]
        text += (
            f" All-reduce bus bandwidth: {bandwidth / 1e9:.2f} GB/s, "
            f"and {cpu_bandwidth / 1e9:.2f} in the checkpoints' CPU group."
        )
    return text


def _describe_shared_keys(result: Result) -> list[str]:
    if not result["shared_keys_memory_bytes"]:
        return []
    share = result["time_s"]["shared_keys"] / result["step_s"]
    return [
        f"Attention over the prefix tree: gathering and merging shared keys take {share:.1%} of a step, "
        f"and up to {result['shared_keys_memory_bytes'] / 1e9:.2f} GB, which the peak includes."
    ]


def _describe_offloading(result: Result) -> list[str]:
    if not result["host_memory_bytes"]:
        return []
    share = result["time_s"]["offload"] / result["step_s"]
    return [
        f"Offloading: each GPU needs {result['host_memory_bytes'] / 1e9:,.1f} GB of its host's memory, which a run "
        f"checks. Waiting for the copies takes {share:.1%} of a step."
    ]


def _describe_host_bound(result: Result) -> list[str]:
    if not result["host_bound"]:
        return []
    share = result["time_s"]["host"] / result["step_s"]
    remedy = "more tokens in a pass (train.packs_per_step, train.forward_tokens)"
    if not result["settings"]["compile"]:
        remedy = f"train.compile=true, or {remedy}"
    return [f"Bound by the host: the GPU waits for the CPU's launches for {share:.0%} of a step. Try {remedy}."]


def describe_plan(result: Result) -> list[str]:
    """Write the lines that come before the tables of `plan`."""
    verdict = "Fits" if result["fits"] else "Does NOT fit"
    peak_gb = result["peak_memory_bytes"] / 1e9
    usable_gb = result["usable_memory_bytes"] / 1e9
    gpu_gb = result["gpu_memory_bytes"] / 1e9
    slowest, fastest = result["tokens_per_s_per_gpu_range"]
    needs_extra = ", which the GPUs' hosts get from the `flash` extra" if result["attention"] == "flash4" else ""
    fewest_gpus = result["fewest_gpus"]
    if not fewest_gpus:
        fewest_gpus = "none. Try train.sequence_parallel, a lower data.seq_len, model.lora or `auto`"
    return [
        f"{result['model']} on {result['gpus']} × {result['gpu']}, in {result['dtype']}. {result['note']}",
        f"{verdict}: tensors peak at {peak_gb:,.1f} GB. "
        f"Of a GPU's {gpu_gb:.1f} GB they may take {usable_gb:.1f}, which leaves headroom.",
        *_describe_offloading(result),
        f"Speed, modelled: {slowest:,.0f} to {fastest:,.0f} tokens/s a GPU. "
        f"The model's own figure is {result['tokens_per_s_per_gpu']:,.0f}, an MFU of {result['mfu']:.0%}.",
        f"Time, modelled: {format_duration(*result['hours_range'])} for {result['steps']:,} steps.",
        f"Fewest GPUs that would do: {fewest_gpus}.",
        f"Settings: {result['settings_summary']}",
        f"Attention: {result['attention']}{needs_extra}",
        f"Isolation: {result['isolated_by']}",
        f"Prefix sharing: {result['prefix_sharing']}. A step computes {result['computed_tokens']:,} of its "
        f"{result['step_tokens']:,} tokens.",
        *_describe_shared_keys(result),
        *_describe_host_bound(result),
        *(f"Warning: {warning}" for warning in result["warnings"]),
    ]


def format_duration(fewest_hours: float, most_hours: float) -> str:
    """Write a range of time, in the largest unit of which its upper end has at least one."""
    if most_hours >= 1:
        unit = "hours"
        per_hour = 1
    elif most_hours >= 1 / 60:
        unit = "minutes"
        per_hour = 60
    else:
        unit = "seconds"
        per_hour = 3600
    amounts = [fewest_hours * per_hour, most_hours * per_hour]
    fewest, most = (f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}" for amount in amounts)
    return f"{fewest} to {most} {unit}"


def describe_run(result: Result) -> str:
    """Write the headline of `report`."""
    parts = [f"{result['steps']:,} steps", f"{result['tokens']:,} tokens"]
    if result["loss"] is not None:
        parts.append(f"loss {result['loss']:.4f}")
    if result["eval_loss"] is not None:
        parts.append(f"eval loss {result['eval_loss']:.4f}")
    parts.append(f"{result['tokens_per_s']:,.0f} tokens/s")
    return ", ".join(parts)
