"""Dealing a step's packs to the ranks."""

from dataclasses import dataclass

import numpy as np

from packing.data.packs import Packs
from packing.stream.steps import Step, StepInfo


@dataclass(frozen=True)
class Share:
    """One rank's part of a step. It may have no pack."""

    info: StepInfo
    packs: Packs


def deal(step: Step, ranks: int) -> list[Share]:
    return [Share(step.info, step.packs.take(np.arange(rank, len(step.packs), ranks))) for rank in range(ranks)]
