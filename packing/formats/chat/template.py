"""Rendering a chat template as transformers does, but with a fixed date and without importing transformers."""

import datetime
import functools
import json
import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from packing.core.errors import PackingError
from packing.formats.chat.settings import ChatSettings

Message = dict[str, Any]

# In a message's text, the row's image number i stands as the character FIRST_IMAGE_MARK + i. These characters are lone
# surrogates, which no valid text holds.
FIRST_IMAGE_MARK = 0xD801
IMAGE_MARKS = re.compile("[\ud801-\udfff]")

# Parameters of `Template.render` and of transformers' `apply_chat_template`. No variable can have such a name.
_RESERVED_NAMES = {"messages", "tools", "add_generation_prompt", "prompt", "self", "conversation"}
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_DICT_ATTRIBUTES = frozenset(dir(dict))  # in jinja, `message.items` is the method even if there is such a key
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


@dataclass(frozen=True)
class Template:
    """A jinja chat template, with everything besides the messages that decides its output."""

    source: str
    variables: dict[str, Any]  # the tokenizer's special tokens, and data.chat_template_kwargs
    date: datetime.date  # what the template takes for today
    image_text: str = ""  # written into the text for each image, if the template knows no part of type "image"
    only_parts: bool = False  # a message's content must be a list of parts, and cannot be a string
    has_images: bool = False  # the messages may hold image marks

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False, **variables: Any
    ) -> str:
        """Render a chat. With `prompt`, the text ends with the generation prompt. `variables` are the row's own."""
        compiled = _compile(self.source)
        values = {**compiled.environment.globals, "documents": None, "strftime_now": self.date.strftime}
        values.update(self.variables, **variables)
        values.update(messages=self.format_messages(messages), tools=tools, add_generation_prompt=prompt)
        # jinja's own `render` spends longer on copying its globals than a short chat takes to render.
        context = Context(compiled.environment, values, None, compiled.blocks)
        return "".join(compiled.root_render_func(context))

    def format_messages(self, messages: list[Message]) -> list[Message]:
        """Give each message's content the form that this template takes: a string, or a list of parts."""
        if not self.has_images and not self.only_parts:
            return messages
        return [message | {"content": self._format_content(message["content"])} for message in messages]

    def _format_content(self, text: str | None) -> str | list[Message] | None:
        if text is None:
            return None
        if self.image_text:
            text = IMAGE_MARKS.sub(lambda _: self.image_text, text)
        if not self.only_parts and not IMAGE_MARKS.search(text):
            return text
        if not text:
            return [{"type": "text", "text": ""}]
        parts: list[Message] = []
        for index, piece in enumerate(IMAGE_MARKS.split(text)):
            if index > 0:
                parts.append({"type": "image"})
            if piece:
                parts.append({"type": "text", "text": piece})
        return parts

    def for_model_with_images(self, mark: str = "", framed_mark: str = "") -> "Template":
        """Find out by trial how a vision-language model's template takes text and images, and return it set up so.

        `mark` is what the processor expects in the rendered text for each image, or "" if the data has no images.
        If the template does not write it, `framed_mark` is put into the messages' text instead.
        """
        template = self
        with_parts = replace(self, only_parts=True)
        if "ASK1" not in self._try_question("ASK1") and "ASK1" in with_parts._try_question("ASK1"):
            template = with_parts
        template = replace(template, has_images=bool(mark))
        if not mark:
            return template
        rendered = template._try_question(f"{chr(FIRST_IMAGE_MARK)}ASK1")
        if rendered.count(mark) == 1 and "ASK1" in rendered:
            return template
        return replace(template, image_text=framed_mark)

    def _try_question(self, question: str) -> str:
        """Render one exchange, or return "" if the template fails on it."""
        try:
            return self.render([make_message("user", question), make_message("assistant", "REPLY1")])
        except Exception:  # a template is code, and may raise anything
            return ""

    def dated_source(self) -> str:
        """Return the source with the date written in, for transformers, which takes no function as a variable."""
        return _DATE_CALL.sub(lambda call: repr(self.date.strftime(call["format"])), self.source)


Templates = dict[str, Template]  # "default", and "tool_use" where a tokenizer has a second template for tools


def make_templates(tokenizer: Any, settings: ChatSettings, instead: str | None = None) -> Templates:
    """Return a transformers tokenizer's chat templates, if it has any. `instead` is a source that replaces them."""
    reserved = sorted(_RESERVED_NAMES.intersection(settings.chat_template_kwargs))
    if reserved:
        raise PackingError(f"data.chat_template_kwargs cannot set '{reserved[0]}'.")
    sources = instead or tokenizer.chat_template
    if not isinstance(sources, dict):
        sources = {"default": sources}
    if not sources.get("default"):
        return {}
    variables = {**tokenizer.special_tokens_map, **settings.chat_template_kwargs}
    names = [name for name in ("default", "tool_use") if name in sources]
    return {name: Template(sources[name], variables, settings.date) for name in names}


def with_default_system_prompt(
    sources: str | dict[str, str] | None, used: Templates, prompt: str
) -> str | dict[str, str] | None:
    """Return a tokenizer's chat templates, changed to give `prompt` to every chat that has no system message.

    `used` are those that the run has rendered with. They know in which form they take a message's content.
    """
    by_name = dict(sources) if isinstance(sources, dict) else {"default": sources or ""}
    by_name |= {name: template.source for name, template in used.items()}
    if not by_name.get("default"):
        return None
    content = [{"type": "text", "text": prompt}] if used and used["default"].only_parts else prompt
    preamble = (
        '{%- if messages and messages[0]["role"] not in ["system", "developer"] %}\n'
        f"    {{%- set messages = [{json_text({'role': 'system', 'content': content})}] + messages %}}\n"
        "{%- endif %}\n"
    )
    if list(by_name) == ["default"]:
        return preamble + by_name["default"]
    return {name: preamble + source for name, source in by_name.items()}


def make_message(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def template_refusal(reason: str) -> PackingError:
    """Make the error for a template that cannot be trained with."""
    return PackingError(f"The chat template is refused: {reason}. Name another with data.chat_template.")


def json_text(value: Any) -> str:
    """Write a value as JSON for a model to read: with no ASCII escapes, and with dates and the like as strings."""
    return json.dumps(value, ensure_ascii=False, default=str)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compile a template, with the options, filters and functions that transformers gives it."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_template_error
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise PackingError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """jinja's sandbox with a shortcut for `message.role` and `loop.first`, which take most of the rendering time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks the targets in some templates. Turns are located without its help."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)  # the tag's name
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _raise_template_error(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. jinja's own would escape HTML characters and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
