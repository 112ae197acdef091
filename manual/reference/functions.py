"""The generated part of docs/api.md: every name in `packing.__all__`, with its signature and its docstring."""

import inspect

import packing
from manual.reference.source import format_signature, require_description


def describe_public_names() -> list[str]:
    """Return the Markdown blocks: a table of all names, and a section for each."""
    table = ["| Name | Purpose |", "|---|---|"]
    sections = []
    for name in sorted(packing.__all__, key=str.lower):
        public = getattr(packing, name)
        description = require_description(public.__doc__, f"packing.{name}")
        table.append(f"| [`{name}`](#{name.lower()}) | {description.splitlines()[0]} |")

        sections.append(f"## {name}")
        if inspect.isfunction(public):
            sections += [_as_code(format_signature(public, f"packing.{name}")), description]
        elif issubclass(public, Exception):
            sections.append(description)
        else:
            sections += [_as_code(format_signature(public.__init__, f"packing.{name}")), description]
            sections += _describe_members(public)
    return ["\n".join(table), *sections]


def _describe_members(owner: type) -> list[str]:
    blocks = []
    for name, member in vars(owner).items():
        if name.startswith("_") or not (inspect.isfunction(member) or inspect.isdatadescriptor(member)):
            continue
        full_name = f"{owner.__name__}.{name}"
        blocks.append(f"### {full_name}")
        if inspect.isfunction(member):
            blocks.append(_as_code(format_signature(member, name)))
        blocks.append(require_description(member.__doc__, full_name))
    return blocks


def _as_code(signature: str) -> str:
    return f"```python\n{signature}\n```"
