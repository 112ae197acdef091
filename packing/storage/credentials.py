"""What the driver's processes on other nodes need in order to reach the same stores."""

import os
from dataclasses import dataclass, field

from packing.storage.retries import trust_all_stores


@dataclass(frozen=True)
class Credentials:
    """The hub token. It travels inside the job, not in a runtime environment, which Ray shows in its logs."""

    hub_token: str | None = field(default=None, repr=False)

    @classmethod
    def of_this_process(cls) -> "Credentials":
        from huggingface_hub import get_token

        return cls(get_token())

    def apply(self) -> None:
        """Set up a worker or an actor to use the stores that the driver has already reached."""
        trust_all_stores()
        if self.hub_token:
            os.environ["HF_TOKEN"] = self.hub_token
