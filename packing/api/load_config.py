"""`packing.load_config`: a validated config, from a file or a dict."""

from collections.abc import Iterable

from packing.config.loading import ConfigLike, read_config
from packing.config.objective_options import fit_to_objective, option_keys
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.errors import PackingError
from packing.core.user_code import load_user_function
from packing.objectives import OBJECTIVES, objective_class
from packing.objectives.base import Objective


def load_config(config: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Validate a YAML file or a dict, after applying each "key=value"."""
    validated = read_config(config, overrides, option_keys(OBJECTIVES))
    return fit_to_objective(validated, _find_objective(validated.train), OBJECTIVES)


def _find_objective(train: TrainConfig) -> type[Objective] | None:
    given = train.objective
    if isinstance(given, str) and ":" in given:
        try:
            given = load_user_function(given, "objective")
        except PackingError:
            if train.objective_options:
                raise
            return None  # a command that only reads the data does not need it, and `train` reports the error
    return objective_class(given)
