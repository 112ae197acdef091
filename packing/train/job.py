"""What the driver hands to every worker."""

from dataclasses import dataclass
from typing import Any

from packing.config import Config
from packing.data.pretrained import Pretrained
from packing.data.spec import StreamSpec
from packing.storage import Location
from packing.stream.cursor import Cursor
from packing.stream.fingerprint import Fingerprint, fingerprint
from packing.train.checkpoints import Checkpoint
from packing.train.schedule import Schedule


@dataclass(frozen=True)
class Job:
    config: Config
    pretrained: Pretrained
    spec: StreamSpec
    schedule: Schedule
    folder: Location
    start: Cursor  # where the run begins if it has no checkpoint of its own
    parent: Checkpoint | None = None  # what a branch begins with

    def record(self, cursor: Cursor) -> dict[str, Any]:
        """All of a checkpoint but its tensors. Dropout is seeded by the step, so no random state is needed."""
        plan = self.spec.plan
        positions = plan.positions(cursor.address.epoch, cursor.address.window)
        return {
            "cursor": cursor.to_json(),
            "positions": {source.name: at for source, at in zip(self.spec.sources, positions, strict=True)},
            "origin": plan.origin.to_json(),
            "stream": run_fingerprint(self.config, self.spec),
            "schedule": {
                "steps": self.schedule.steps,
                "warmup": self.schedule.warmup,
                "next_rate": self.schedule.rate(cursor.step + 1),
            },
            "config": self.config.saved(),
        }


def run_fingerprint(config: Config, spec: StreamSpec) -> Fingerprint:
    return fingerprint(spec, packs_per_step=config.train.packs_per_step)
