"""`packing.load_config`: a validated config, from a file or a dict."""

from collections.abc import Iterable

from packing.config.loading import ConfigLike, read_config
from packing.config.objective_options import fit_to_objective, option_keys
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.user_code import load_user_function
from packing.objectives import OBJECTIVES, objective_class
from packing.objectives.base import Objective


def load_config(config: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a config, and return it with each key as an attribute.

    ```python
    config = packing.load_config("my.yaml", ["data.seq_len=4096"])
    config.train.lr
    ```

    Unlike the other functions, it takes its overrides as one list. The result is frozen. Its `train.lr` is a number,
    also where the config says `auto`. No data is read, so `data.seq_len` may still be `"auto"`: `Batches.seq_len` has
    the number.
    """
    validated = read_config(config, overrides, option_keys(OBJECTIVES))
    objective = _find_objective(validated.train)
    fitted = fit_to_objective(validated, objective, OBJECTIVES)
    if not fitted.train.lr_is_auto:
        return fitted
    # A loop of the user's own gives `train.lr` to its optimizer, so it has to be a number.
    rates = (objective or Objective).learning_rates
    rate = rates.choose(lora=bool(fitted.model.lora), from_scratch=fitted.model.from_scratch)
    return fitted.model_copy(update={"train": fitted.train.with_auto_lr(rate)})


def _find_objective(train: TrainConfig) -> type[Objective] | None:
    given = train.objective
    if isinstance(given, str) and ":" in given:
        given = load_user_function(given, "objective")
    return objective_class(given)
