"""LLaMA-Factory's `stage`, with the options of its loss."""

from packing.porting.keys import Keys

_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto", "orpo": "orpo"}
_PAIR_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
# The objectives' options, each with the stages that read it. `dpo_*`, `kto_beta` and `orpo_beta` are older names.
_STAGES_OF_OPTION = {
    "pref_beta": ("dpo", "kto"),
    "pref_ftx": ("dpo", "kto"),
    "pref_loss": ("dpo",),
    "dpo_beta": ("dpo",),
    "dpo_ftx": ("dpo",),
    "dpo_loss": ("dpo",),
    "dpo_label_smoothing": ("dpo",),
    "simpo_gamma": ("dpo",),
    "kto_beta": ("kto",),
    "kto_chosen_weight": ("kto",),
    "kto_rejected_weight": ("kto",),
    "orpo_beta": ("orpo",),
}


def carry_objective(keys: Keys, stage: str) -> None:
    """Set `train.objective` and its options."""
    if stage not in _STAGES:
        raise keys.error(
            "stage",
            f"is {stage}, which has no counterpart. These have: {', '.join(_STAGES)}. For RL, see docs/guides/rl.md",
        )
    objective = _STAGES[stage]
    if objective == "sft":
        keys.carried("stage", "train.objective: sft, the default, is next-token prediction on texts or chats.")
    else:
        keys.carry("stage", "train.objective", objective)

    for key, stages in _STAGES_OF_OPTION.items():
        if stage not in stages:
            keys.not_needed(key, "It is for another stage.")
    if stage == "dpo":
        _carry_pair_loss(keys)
    if stage == "kto":
        keys.carry("kto_chosen_weight", "train.desirable_weight", keys.number("kto_chosen_weight", 1))
        keys.carry("kto_rejected_weight", "train.undesirable_weight", keys.number("kto_rejected_weight", 1))
    if stage in ("dpo", "kto", "orpo"):
        beta_key = keys.first_of("pref_beta", f"{stage}_beta")
        keys.carry(beta_key, "train.beta", keys.number(beta_key, 0.1))


def _carry_pair_loss(keys: Keys) -> None:
    loss_key = keys.first_of("pref_loss", "dpo_loss")
    objective = _PAIR_LOSSES.get(keys.text(loss_key, "sigmoid"), "")
    if objective:
        keys.carry(loss_key, "train.objective", objective)
    sft_weight_key = keys.first_of("pref_ftx", "dpo_ftx")
    if sft_weight_key in keys and objective != "orpo":
        keys.carry(sft_weight_key, "train.sft_weight", keys.number(sft_weight_key))
    if "dpo_label_smoothing" in keys and objective == "dpo":
        keys.carry("dpo_label_smoothing", "train.label_smoothing", keys.number("dpo_label_smoothing"))
    if objective == "simpo":
        keys.carry("simpo_gamma", "train.simpo_gamma", keys.number("simpo_gamma", 0.5))
    else:
        keys.not_needed("simpo_gamma", "It is for another loss.")
