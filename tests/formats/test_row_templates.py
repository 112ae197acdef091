"""A source's `transform` as templates."""

import pytest

from packing import PackingError, load_config
from packing.core.user_code import load_row_function
from tests.support import config_of, documents_of, write


def test_a_row_gets_the_first_template_that_it_can_fill(model, tokenizer, tmp_path):
    path = write(tmp_path / "rows.parquet", **{"a.b": ["x", "y", "z"], "hint": ["h", "", None], "n": [1, 2, 3]})
    source = {"path": path, "transform": {"text": ["{a.b} ({hint}) {n}", "{{{a.b}}} {n}"]}}
    texts = [tokenizer.decode(ids) for ids, _ in documents_of(config_of(model, source))]
    assert texts == ["x (h) 1</s>", "{y} 2</s>", "{z} 3</s>"]


def test_an_empty_column_that_every_template_has_does_not_cost_a_row_its_other_columns():
    transform = load_row_function({"text": ["{ask}|{hint:.2}", "{ask}"]})
    assert transform({"ask": "", "hint": "kept"}) == [{"text": "|ke"}]
    assert transform({"ask": "", "hint": 123}) == [{"text": "|12"}]


def test_a_field_is_only_a_columns_name():
    (problem,) = load_row_function({"text": "{a.__class__}"})({"a": "x"})
    assert "'a.__class__' is null or missing" in str(problem)


def test_a_row_that_lacks_a_column_is_a_bad_row(model, tmp_path):
    source = {"path": write(tmp_path / "rows.parquet", body=["x", None]), "transform": {"text": "{body}"}}
    with pytest.raises(PackingError, match=r"row 1: .*'body' is null or missing"):
        documents_of(config_of(model, source))


def test_the_digest_follows_the_templates():
    assert load_row_function({"text": "{a}"}).digest != load_row_function({"text": "{a} "}).digest


@pytest.mark.parametrize(
    "template", ["{open", "{}", 'Reply as {"a": 1}', "{a!r}", "{a:>9}", "{a:{b}}", {"unquoted": None}, []]
)
def test_what_is_no_template_is_refused(template):
    with pytest.raises(PackingError, match=r"data.sources.0.transform.* text (is no template|should be a text)"):
        load_config(config_of("m", {"path": "d", "transform": {"text": template}}))
