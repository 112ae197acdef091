"""The objectives, and the table of their names."""

from collections.abc import Mapping
from typing import Any

from packing.core.errors import PackingError, suggestion
from packing.core.user_code import UserFunction
from packing.objectives.base import Objective
from packing.objectives.distill import Distill
from packing.objectives.grpo import Grpo
from packing.objectives.kto import Kto
from packing.objectives.next_token import NextToken
from packing.objectives.preference import Dpo, Ipo, Orpo, Simpo
from packing.objectives.reward import Reward
from packing.objectives.user_function import FunctionObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": NextToken,
    "dpo": Dpo,
    "ipo": Ipo,
    "orpo": Orpo,
    "simpo": Simpo,
    "reward": Reward,
    "kto": Kto,
    "distill": Distill,
    "grpo": Grpo,
}
_OTHER_TRAINERS_NAMES = {
    "pt": "sft",
    "pretrain": "sft",
    "clm": "sft",
    "rm": "reward",
    "kd": "distill",
    "gkd": "distill",
}


def objective_class(given: str | UserFunction) -> type[Objective] | None:
    """Return the class that `train.objective` names. None if it names a plain function."""
    if isinstance(given, str):
        if given not in OBJECTIVES:
            names = ", ".join(OBJECTIVES)
            hint = suggestion(_OTHER_TRAINERS_NAMES.get(given.lower(), given.lower()), OBJECTIVES)
            raise PackingError(f"train.objective should be one of {names} or module:function, not '{given}'.{hint}")
        return OBJECTIVES[given]
    code = given.function
    return code if isinstance(code, type) and issubclass(code, Objective) else None


def make_objective(given: str | UserFunction, options: Mapping[str, Any]) -> Objective:
    if kind := objective_class(given):
        return kind(**options)
    assert isinstance(given, UserFunction)
    return FunctionObjective(given)
