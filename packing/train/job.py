"""What the driver hands to every worker."""

from dataclasses import dataclass

from packing.config import Config
from packing.data.pretrained import Pretrained
from packing.storage import Location
from packing.stream.feeder import Feed
from packing.train.placement import Placement
from packing.train.schedule import Schedule


@dataclass(frozen=True)
class Job:
    config: Config
    pretrained: Pretrained
    feed: Feed
    schedule: Schedule
    placement: Placement
    folder: Location
