"""The generated part of docs/commands.md: every command, with the help of its arguments and options."""

from typing import Any

import typer.main

import packing
from manual.reference.source import require_description
from packing.cli import app


def describe_commands() -> list[str]:
    """Return the Markdown blocks: a table of all commands, and a section for each."""
    group: Any = typer.main.get_command(app)
    table = ["| Command | Purpose |", "|---|---|"]
    sections = []
    for name, command in group.commands.items():
        description = require_description(command.help, f"packing {name}")
        table.append(f"| [`{name}`](#packing-{name}) | {description.splitlines()[0]} |")

        usage = " ".join(["packing", name, *map(_format_usage, sorted(command.params, key=_is_option))])
        sections += [f"## packing {name}", f"```text\n{usage}\n```", description]
        rows = [_format_row(parameter, name) for parameter in command.params]
        sections.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
        if name in packing.__all__:
            sections.append(f"In Python, this is [`packing.{name}`](api.md#{name}).")
    return ["\n".join(table), *sections]


def _is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def _format_parameter(parameter: Any) -> str:
    placeholder = parameter.metavar or parameter.name.upper()
    if not _is_option(parameter):
        return placeholder
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {placeholder}"


def _format_usage(parameter: Any) -> str:
    text = _format_parameter(parameter)
    return f"[{text}]" if _is_option(parameter) and not parameter.required else text


def _format_row(parameter: Any, command_name: str) -> str:
    text = _format_parameter(parameter)
    meaning = require_description(parameter.help, f"{text} of packing {command_name}")
    if not parameter.required and parameter.default is not None and parameter.default is not False:
        meaning += f" Default: `{parameter.default}`."
    return f"| `{text}` | {meaning} |"
