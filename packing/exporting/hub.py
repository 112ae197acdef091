"""Uploading an export to the Hugging Face hub."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from packing.core.errors import PackingError, brief
from packing.exporting.private_paths import link_without_paths
from packing.storage.location import Location

# An earlier export's copy of one of these would be loaded in place of the new weights, so an upload removes them.
_STALE_PATTERNS = ["model*.safetensors*", "adapter_model.safetensors", "adapter_config.json", "config.json"]


@dataclass(frozen=True)
class Repository:
    """A model repository that may be written to."""

    api: HfApi
    name: str

    @classmethod
    def open(cls, name: str, public: bool) -> "Repository":
        """Create the repository if it does not exist. One that exists with the other visibility is refused."""
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise PackingError(f"--push should be OWNER/NAME, not '{name}'.")
        api = HfApi(os.environ.get("HF_ENDPOINT"))
        with _explaining_hub_errors(name):
            api.create_repo(name, private=not public, exist_ok=True)
            is_private = api.model_info(name).private
        if public and is_private:
            raise PackingError(f"--push: {name} exists, and is private. Change that on the hub, or leave out --public.")
        if not public and is_private is False:
            raise PackingError(f"--push: {name} exists, and is public. Give --public, or another name.")
        return cls(api, name)

    def upload(self, folder: Location, message: str) -> str:
        """Upload a local folder as one commit, less the paths in its configs, and return the repository's address."""
        with tempfile.TemporaryDirectory() as public_folder:
            link_without_paths(Path(folder.path), Path(public_folder))
            with _explaining_hub_errors(self.name):
                self.api.upload_folder(
                    repo_id=self.name,
                    folder_path=public_folder,
                    commit_message=message,
                    delete_patterns=_STALE_PATTERNS,
                )
        return f"{self.api.endpoint}/{self.name}"


@contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises many kinds
        raise PackingError(
            f"Cannot push to {name}: {brief(error)} Pushing needs a token with write access: run `hf auth login`."
        ) from None
