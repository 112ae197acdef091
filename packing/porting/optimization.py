"""What both trainers hand to transformers' Trainer: the optimizer, the schedule, the run's length and its batch."""

from packing.porting.keys import Keys

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_ADAMW_8BIT = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit")
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "cosine_with_restarts": "cosine",  # it has one cycle, unless lr_scheduler_kwargs asks for more
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
MUON_DIFFERS = "Implementations of Muon scale their updates differently, so tune train.lr again."


def carry_optimizer(keys: Keys, name_key: str) -> None:
    """Carry the optimizer and its settings, apart from the learning rate."""
    name = keys.text(name_key, "adamw_torch")
    if name in _ADAMW:
        keys.carried(name_key, "AdamW, which is the default.")
    elif name in _ADAMW_8BIT:
        keys.carry(name_key, "train.optimizer", "adamw_8bit")
    elif name == "adamw_torch_8bit":
        keys.carry(name_key, "train.optimizer", "adamw_8bit", "It is bitsandbytes' and not torchao's.")
    elif name == "muon":
        keys.carry(name_key, "train.optimizer", "muon", MUON_DIFFERS)
    else:
        keys.not_carried(name_key, "AdamW is used, which may need another learning rate and more memory.")

    keys.carry("weight_decay", "train.weight_decay", keys.number("weight_decay", 0))
    betas = [keys.number("adam_beta1", 0.9), keys.number("adam_beta2", 0.999)]
    for key in ("adam_beta1", "adam_beta2"):
        if key in keys:
            keys.carry(key, "train.betas", betas)
    if "adam_epsilon" in keys:
        keys.carry("adam_epsilon", "train.eps", keys.number("adam_epsilon"))
    if "max_grad_norm" in keys:
        keys.carry("max_grad_norm", "train.max_grad_norm", keys.number("max_grad_norm") or None)


def carry_schedule(keys: Keys, name_key: str, default: str) -> None:
    """Carry the schedule's shape and floor. The learning rate and the warm-up must have been carried."""
    name = keys.text(name_key, default)
    options = keys.section("lr_scheduler_kwargs")
    train = keys.port.tree["train"]
    if name not in _SCHEDULES:
        train["schedule"] = "linear" if name == "polynomial" else "cosine"
        train["min_lr_ratio"] = 0
        keys.not_carried(name_key, f"The learning rate follows a {train['schedule']} decay to 0.")
        return
    keys.carry(name_key, "train.schedule", _SCHEDULES[name])

    if name == "constant":
        train["warmup"] = 0
        for key in ("warmup_steps", "warmup_ratio"):
            keys.port.entries.pop(key, None)
            keys.carried(key, "train.warmup: 0, since the original's `constant` schedule ignores the warm-up.")
    if train["schedule"] == "constant":
        return

    if name == "warmup_stable_decay":
        if "num_decay_steps" in options:
            options.carry("num_decay_steps", "train.decay", options.count("num_decay_steps"))
        options.carried("decay_type", "The decay is linear.")
        if options.text("decay_type", "cosine") != "linear":
            options.differs("decay_type", "The decay is linear, and the original's is not.")
    floor_key = options.first_of("min_lr_rate", "min_lr_ratio")
    if "min_lr" in options and train.get("lr"):
        options.carry("min_lr", "train.min_lr_ratio", round(options.number("min_lr") / train["lr"], 12))
    elif floor_key in options:
        options.carry(floor_key, "train.min_lr_ratio", options.number(floor_key))
    elif name == "cosine" and "cosine_min_lr_ratio" in keys:  # axolotl's
        keys.carry("cosine_min_lr_ratio", "train.min_lr_ratio", keys.number("cosine_min_lr_ratio"))
    else:
        keys.carry("(the final learning rate)", "train.min_lr_ratio", 0)


def carry_warmup(keys: Keys, key: str, other_key: str) -> None:
    """Carry the warm-up from `key`, which is `warmup_steps` or `warmup_ratio`, and which overrules the other."""
    amount = keys.number(key)
    if key == "warmup_ratio":
        amount = min(amount, 0.999999)  # 1 would mean one step
    keys.carry(key, "train.warmup", amount)
    keys.not_needed(other_key, f"{key} overrules it.")


def carry_length(keys: Keys, epochs_key: str, default_epochs: int) -> None:
    """Carry the epochs or the steps. Here the first limit would end a run, and there `max_steps` alone does."""
    if keys.text("max_steps", "-1") not in ("-1", "0"):
        keys.carry("max_steps", "train.max_steps", keys.count("max_steps"))
        keys.not_needed(epochs_key, "max_steps overrules it.")
        return
    keys.not_needed("max_steps", "It is switched off.")
    keys.carry(epochs_key, "train.epochs", keys.number(epochs_key, default_epochs))


def carry_batch(keys: Keys, per_gpu: int, batch_keys: tuple[str, ...], stated_gpus: int | None) -> None:
    """Carry the global batch size. `data.packing` must have been set, to `none` if the original did not pack.

    `per_gpu` is the sequences that one GPU trains on in a step, and `stated_gpus` the GPUs that the config implies.
    """
    port = keys.port
    gpus = port.gpus or stated_gpus
    gpus_per_sequence = port.tree["train"].get("sequence_parallel", 1)
    replicas = max((gpus or 1) // gpus_per_sequence, 1)
    packs = per_gpu * replicas
    port.set("train.packs_per_step", packs)
    note = f"train.packs_per_step: {packs}, the global batch: {per_gpu} for each of {replicas} data-parallel GPUs."
    if replicas == 1:
        note = f"train.packs_per_step: {packs}, the global batch. Gradient accumulation is automatic."
    for key in batch_keys:
        keys.carried(key, note)
    if not any(key in keys for key in batch_keys):
        keys.carry(batch_keys[0], "train.packs_per_step", packs)
    if not gpus:
        keys.differs(
            "(the number of GPUs)",
            f"The config does not say, so train.packs_per_step: {packs} is the batch of {gpus_per_sequence} GPU. "
            "It does not grow with the GPUs here. If the original trained on more, multiply it, or convert again with "
            "--gpus N.",
        )


def carry_no_packing(keys: Keys, key: str) -> None:
    """Give a step as many examples as the original's had. They are still computed with no padding."""
    keys.port.set("data.packing", "none")
    note = (
        "data.packing: none, so train.packs_per_step counts examples, as the original did. Nothing is padded. "
        "Another packer puts many examples in a pack, so lower train.packs_per_step if you choose one."
    )
    keys.explain(key, note)
