"""axolotl's `rl` and `reward_model`, with the options of their losses."""

from packing.porting.keys import Keys

_OBJECTIVES = ("dpo", "ipo", "orpo", "simpo", "kto", "grpo")
_GRPO_DIFFERS = (
    "`packing train` learns from stored rollouts, and these sources hold prompts. To sample and reward while training, "
    "give this config to packing.Engine in a loop of your own: see docs/guides/rl.md."
)


def carry_objective(keys: Keys) -> None:
    """Set `train.objective` and its options."""
    if keys.flag("process_reward_model"):
        raise keys.error("process_reward_model", "has no counterpart: a reward model here scores whole answers")
    if keys.flag("reward_model"):
        keys.carry("reward_model", "train.objective", "reward")
        if keys.number("num_labels", 1) == 1:
            keys.carried("num_labels", "A reward model gives one score.")
        if "center_rewards_coefficient" in keys:
            coefficient = keys.number("center_rewards_coefficient")
            keys.carry("center_rewards_coefficient", "train.center_rewards_coefficient", coefficient)
        return
    if not keys.get("rl"):
        for key in ("rl_beta", "dpo_beta", "orpo_alpha", "simpo_gamma", "cpo_alpha"):
            keys.not_needed(key, "Without `rl` the original does not use it either.")
        return

    objective = keys.text("rl").lower()
    if objective not in _OBJECTIVES:
        raise keys.error("rl", f"is {objective}, which has no counterpart. These have: {', '.join(_OBJECTIVES)}")
    keys.carry("rl", "train.objective", objective, _GRPO_DIFFERS if objective == "grpo" else "")
    if objective == "grpo":
        _carry_grpo_options(keys.section("trl"))
    else:
        _carry_preference_options(keys, objective)


def _carry_grpo_options(trl: Keys) -> None:
    """Carry the options of the loss. Those of sampling are arguments of `Engine.generate`."""
    for name in ("beta", "epsilon", "epsilon_high"):
        if name in trl:
            trl.carry(name, f"train.{name}", trl.number(name))
    if isinstance(trl.get("scale_rewards"), bool):
        trl.carry("scale_rewards", "train.scale_rewards", trl.flag("scale_rewards"))


def _carry_preference_options(keys: Keys, objective: str) -> None:
    trl = keys.section("trl")
    if "beta" in trl:
        trl.carry("beta", "train.beta", trl.number("beta"))
        beta_key = "trl.beta"
    else:
        beta_key = keys.first_of("rl_beta", "dpo_beta", "orpo_alpha")
        keys.carry(beta_key, "train.beta", keys.number(beta_key, 0.1))
    for key in ("rl_beta", "dpo_beta", "orpo_alpha"):
        if key != beta_key:
            keys.not_needed(key, f"{beta_key} overrules it.")

    if objective == "dpo":
        _carry_dpo_losses(keys)
    elif objective == "simpo":
        keys.carry("simpo_gamma", "train.simpo_gamma", keys.number("simpo_gamma", 0.5))
        keys.carry("cpo_alpha", "train.sft_weight", keys.number("cpo_alpha", 1))  # TRL adds this loss unless it is 0
    elif objective == "kto":
        for name in ("desirable_weight", "undesirable_weight"):
            keys.carry(f"kto_{name}", f"train.{name}", keys.number(f"kto_{name}") or 1)


def _carry_dpo_losses(keys: Keys) -> None:
    losses = keys.names("dpo_loss_type") or ["sigmoid"]
    if losses == ["ipo"]:
        keys.carry("dpo_loss_type", "train.objective", "ipo")
    elif losses == ["sigmoid"]:
        keys.carried("dpo_loss_type", "train.objective: dpo")
    if losses != ["ipo"] and "dpo_label_smoothing" in keys:
        keys.carry("dpo_label_smoothing", "train.label_smoothing", keys.number("dpo_label_smoothing"))
    if "rpo_alpha" in keys:
        keys.carry("rpo_alpha", "train.sft_weight", keys.number("rpo_alpha"))
