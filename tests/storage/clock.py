"""A clock on which an outage of minutes takes no time."""

from packing.storage.retries import PROCESS


class InstantClock:
    """Time passes only by sleeping, and sleeping returns at once."""

    def __init__(self):
        self.pauses = []

    def monotonic(self):
        return sum(self.pauses)

    def sleep(self, seconds):
        self.pauses.append(seconds)


def use_instant_clock():
    """For a process that ends with its test, such as a rank."""
    PROCESS.clock = InstantClock()
