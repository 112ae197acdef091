"""Writing a finished conversion: the list of keys for the terminal, and the config with that list in its comments."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import yaml

from packing.core.uris import without_secrets
from packing.porting.port import Entry, Fate, Port, shown

_TO_REVIEW = (Fate.NOT_CARRIED, Fate.DIFFERS)
_FOR_THE_RECORD = (Fate.DEFAULT, Fate.CARRIED, Fate.NOT_NEEDED)
_SECRET_KEY = re.compile(r"(hub|hf|auth|access)_token|api_?key|secret|password|webhook|storage_options", re.IGNORECASE)
_LINE_WIDTH = 116
_VALUE_CHARS = 80


class _Dumper(yaml.SafeDumper):
    """Writes a text with line breaks on one line, a list of names in brackets, and no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        is_short = all(not isinstance(entry, dict) and len(str(entry)) < 40 for entry in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def report_text(port: Port) -> str:
    """List every key. Those to review come last, where a terminal leaves them in view."""
    return "\n".join([_title(port), *_lines(port, reversed(_TO_REVIEW + _FOR_THE_RECORD))])


def config_text(port: Port) -> str:
    """Write the config, with the keys to review above it and the others below."""
    above = _as_comment([_title(port), *_lines(port, _TO_REVIEW)])
    below = _as_comment(_lines(port, _FOR_THE_RECORD)[1:])
    body = yaml.dump(port.tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)
    return f"{above}\n{body}\n{below}"


def _title(port: Port) -> str:
    return _on_one_line(f"Converted from the {port.trainer} config {port.original}.")


def _as_comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _lines(port: Port, fates: Iterable[Fate]) -> list[str]:
    lines = []
    for fate in fates:
        keys_by_note: dict[str, list[str]] = {}
        for key, entry in port.entries.items():
            if entry.fate is fate:
                keys_by_note.setdefault(entry.note, []).append(_key_with_value(key, entry))
        if keys_by_note:
            lines += ["", f"{fate.value}:"]
        for note, keys in keys_by_note.items():
            lines += textwrap.wrap(
                _on_one_line(f"{', '.join(keys)} -> {note}"),
                width=_LINE_WIDTH,
                initial_indent="  ",
                subsequent_indent="      ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    return lines


def _key_with_value(key: str, entry: Entry) -> str:
    if entry.value is None:
        return key
    text = without_secrets(shown(entry.value))
    holds_secret = isinstance(entry.value, dict | list) and _SECRET_KEY.search(text)
    if holds_secret or _SECRET_KEY.search(key):
        return f"{key}: (hidden)"
    if len(text) > _VALUE_CHARS:
        text = f"{text[:_VALUE_CHARS]}..."
    return f"{key}: {text}"


def _on_one_line(text: str) -> str:
    """Escape all that could end a comment or drive a terminal. YAML has more line breaks than \\n, such as U+2028."""
    characters = without_secrets(text)
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in characters)
