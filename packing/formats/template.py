"""Rendering a chat template as transformers does, with a fixed date."""

import datetime
import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jinja2
import jinja2.ext
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from packing.config.schema import DataConfig
from packing.core.errors import PackingError

_DICT_ATTRIBUTES = frozenset(dir(dict))  # these come before the keys
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})

FIRST_MARK = 0xD801  # in a message's text, the character that stands for the row's first image
MARKS = re.compile("[\ud801-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Template:
    source: str
    variables: dict[str, Any]  # the tokenizer's special tokens, and data.chat_template_kwargs
    date: datetime.date
    image_text: str = ""  # what is written for an image, if the template takes no part that is one
    only_parts: bool = False  # it takes no plain text for a message's content
    has_images: bool = False

    def given(self, messages: list[Message]) -> list[Message]:
        """In the form that this template takes."""
        if not self.has_images and not self.only_parts:
            return messages
        return [each | {"content": self._content(each["content"])} for each in messages]

    def _content(self, text: str | None) -> Any:
        if text and self.image_text:
            text = MARKS.sub(lambda _: self.image_text, text)
        if text is None or not (self.only_parts or MARKS.search(text)):
            return text
        parts = [part for each in MARKS.split(text) for part in ({"type": "image"}, {"type": "text", "text": each})]
        return [part for part in parts[1:] if part.get("text") != "" or not text]

    def for_model_with_images(self, mark: str = "", framed_mark: str = "") -> "Template":
        """`mark`: what it is to write for an image, if the data has any."""

        def render(template: Template, text: str) -> str:
            with suppress(Exception):  # a template is code, and may raise anything
                return template.render([message_of("user", text), message_of("assistant", "REPLY1")])
            return ""

        own = replace(self, only_parts=True)
        own = own if "ASK1" not in render(self, "ASK1") and "ASK1" in render(own, "ASK1") else self
        written = render(own := replace(own, has_images=bool(mark)), f"{chr(FIRST_MARK)}ASK1") if mark else ""
        return (
            own
            if not mark or (written.count(mark) == 1 and "ASK1" in written)
            else replace(own, image_text=framed_mark)
        )

    def dated_source(self) -> str:
        """The source with the date written in, for transformers, which takes no function as a variable."""
        call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
        return re.sub(call, lambda match: repr(self.date.strftime(match[2])), self.source)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False, **variables: Any
    ) -> str:
        """`prompt`: end with the generation prompt."""
        compiled = _compile(self.source)
        values = {**compiled.environment.globals, "documents": None, "strftime_now": self.date.strftime}
        values.update(self.variables, **variables)
        values.update(messages=self.given(messages), tools=tools, add_generation_prompt=prompt)
        # `Template.render` spends longer on copying its globals than a short chat takes to render.
        return "".join(compiled.root_render_func(Context(compiled.environment, values, None, compiled.blocks)))


Templates = dict[str, Template]  # "default", and "tool_use" where a tokenizer has a second one


_RESERVED = {"messages", "tools", "add_generation_prompt", "prompt", "self", "conversation"}


def templates_of(tokenizer: Any, data: DataConfig, instead: str | None = None) -> Templates:
    for name in _RESERVED & set(data.chat_template_kwargs):
        raise PackingError(f"data.chat_template_kwargs cannot set '{name}'.")
    given = instead or tokenizer.chat_template
    sources = given if isinstance(given, dict) else {"default": given}
    if not sources.get("default"):
        return {}
    variables = {**tokenizer.special_tokens_map, **data.chat_template_kwargs}
    return {name: Template(sources[name], variables, data.date) for name in ("default", "tool_use") if name in sources}


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same answers, sooner: most of a chat's rendering is `message.role` and `loop.first`."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the tag that marks targets in some templates. Turns are located the same way with or without it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise PackingError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from None


def message_of(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def refusal(reason: str) -> PackingError:
    return PackingError(f"The chat template is refused: {reason}. Name another with data.chat_template.")


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
