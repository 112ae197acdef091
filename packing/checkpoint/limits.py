"""Whether a run has reached one of the limits that end it."""

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.record import History
from packing.config.train import TrainConfig
from packing.stream.cursor import Cursor

# `epoch_part` is an estimate and may pass 1, but only the stream says when an epoch has ended.
_ALMOST_AN_EPOCH = 1 - 1e-9


def epochs_done(cursor: Cursor) -> float:
    """Return how many epochs lie before the cursor. The whole part is exact, and the fraction is an estimate."""
    return cursor.address.epoch + min(cursor.epoch_part, _ALMOST_AN_EPOCH)


def limit_reached(config: TrainConfig, cursor: Cursor, stale: int = 0) -> str | None:
    """Name the limit that ends the run at this cursor, if one does. `stale` counts the evaluations since the best."""
    for key, limit, done in (
        ("max_steps", config.max_steps, cursor.step),
        ("max_tokens", config.max_tokens, cursor.tokens),
        ("epochs", config.epochs or config.epoch_limit, epochs_done(cursor)),
        ("early_stopping", config.early_stopping, stale),
    ):
        if limit is not None and done >= limit:
            return f"train.{key}={limit}"
    if cursor.address.ended:
        return "every source's max_epochs"
    return None


def has_finished(config: TrainConfig, checkpoint: Checkpoint, history: History | None = None) -> str | None:
    """Name the limit that the run has reached at this checkpoint, if it has reached one.

    `history` is what the run goes on with, if that is not the checkpoint's.
    """
    return limit_reached(config, checkpoint.cursor, (history or checkpoint.record.history).stale)
