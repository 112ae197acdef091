"""Writing local files that must not replace any."""

import os

from packing.core.errors import PackingError


def write_new_files(texts: dict[str, str]) -> None:
    """Write each text to its path. If one exists or cannot be written, none is left behind."""
    written = []
    for path, text in texts.items():
        try:
            with open(path, "x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                written.append(path)
                file.write(text)
        except OSError as error:
            for own_path in written:
                os.remove(own_path)
            reason = "it already exists" if isinstance(error, FileExistsError) else error.strerror
            raise PackingError(f"Cannot write {path}: {reason}.") from None
