"""The hub token, on its way from the driver to the processes that download.

It travels inside the job, not in a runtime environment, which Ray shows in its dashboard and logs.
"""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Credentials:
    hub_token: str | None = field(default=None, repr=False)

    @classmethod
    def of_this_process(cls) -> "Credentials":
        from huggingface_hub import get_token

        return cls(get_token())

    def apply(self) -> None:
        if self.hub_token:
            os.environ["HF_TOKEN"] = self.hub_token
