"""What pairs and groups mean for the size of a micro-batch. The stream finds it, for the engine and the planner."""

from dataclasses import dataclass

from packing.core.prefixes import MOST_TOKENS_PER_COMPUTED

PACKS_JOINED = (1, 2, 4)  # the sizes, in packs, at which `PackLimits.division_costs` is measured
SMALL_DIVISION_COST = 1.05


@dataclass(frozen=True)
class PackLimits:
    """The defaults are those of data with neither pairs nor groups."""

    has_pairs: bool = False
    has_groups: bool = False
    # For each of `PACKS_JOINED`: the tokens that are computed if groups are divided to fit so many packs, over those
    # that are computed if none is divided.
    division_costs: tuple[float, ...] = (1.0,) * len(PACKS_JOINED)

    def example_tokens(self, seq_len: int) -> int:
        """Return the most tokens of one example, which lies in one pass. A pair's sides may share next to nothing."""
        return 2 * seq_len if self.has_pairs else seq_len

    def pack_tokens(self, seq_len: int) -> int:
        """Return the most tokens that a pack holds, with every prefix counted each time."""
        return MOST_TOKENS_PER_COMPUTED * seq_len if self.has_groups else self.example_tokens(seq_len)

    def division_cost(self, packs: float) -> float:
        """Return by how much divided groups multiply the work, in micro-batches that compute so many packs."""
        return min(
            cost for joined, cost in zip(PACKS_JOINED, self.division_costs, strict=True) if joined <= max(packs, 1)
        )

    @property
    def packs_worth_joining(self) -> int:
        """The fewest packs in a micro-batch at which more would save little."""
        enough = SMALL_DIVISION_COST * min(self.division_costs)
        return next(packs for packs in PACKS_JOINED if self.division_cost(packs) <= enough)
