"""Rendering a chat template."""

import datetime
import types

import pytest
from jinja2.exceptions import SecurityError

from packing.core.errors import PackingError
from packing.formats.chat.settings import ChatSettings
from packing.formats.chat.template import FIRST_IMAGE_MARK, Template, make_templates
from tests.formats.chats import say

DATE = datetime.date(2024, 1, 1)
IMAGE = chr(FIRST_IMAGE_MARK)


def settings_with(**variables):
    return ChatSettings(chat_template=None, chat_template_kwargs=variables, date=DATE, targets="auto", reasoning="auto")


def test_templates_get_the_special_tokens_the_variables_and_the_date():
    sources = {"default": "{{ eos_token }} {{ mood }} {{ strftime_now('%Y') }}", "tool_use": "tools", "rag": "unused"}
    tokenizer = types.SimpleNamespace(chat_template=sources, special_tokens_map={"eos_token": "</s>"})
    templates = make_templates(tokenizer, settings_with(mood="calm"))
    assert {name: template.render([]) for name, template in templates.items()} == {
        "default": "</s> calm 2024",
        "tool_use": "tools",
    }
    with pytest.raises(PackingError, match="chat_template_kwargs cannot set 'messages'"):
        make_templates(tokenizer, settings_with(messages=[]))


@pytest.mark.parametrize(
    ("options", "text", "content"),
    [
        ({}, "a", "a"),
        ({}, f"{IMAGE}a{IMAGE}", [{"type": "image"}, {"type": "text", "text": "a"}, {"type": "image"}]),
        ({"image_text": "<image>"}, f"a{IMAGE}", "a<image>"),
        ({"only_parts": True}, "", [{"type": "text", "text": ""}]),
        ({"only_parts": True}, None, None),
    ],
    ids=["text", "image parts", "image as text", "empty part", "no content"],
)
def test_content_has_the_form_that_the_template_takes(options, text, content):
    template = Template("", {}, DATE, has_images=True, **options)
    assert template.format_messages([say("user", text)]) == [say("user", content)]


@pytest.mark.parametrize("reach", ["m.clear()", "m.__class__.__mro__", "loop._iterator.close()"])
def test_a_template_stays_in_its_sandbox(reach):
    template = Template("{% for m in messages %}{{ " + reach + " }}{% endfor %}", {}, DATE)
    with pytest.raises(SecurityError):
        template.render([say("user", "a") | {"clear": "a key"}])
