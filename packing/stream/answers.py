"""What only many rows show of a source's answers: whether they are replies in a chat, and whether there are any."""

from collections.abc import Collection

from packing.core.errors import PackingError
from packing.core.problems import Problem
from packing.formats.chat.prompts import run_together
from packing.sources.records import Record
from packing.stream.read.sample import Sample
from packing.stream.read.source import Source

_ROWS_AT_ONCE = 100
_WRITTEN_BY_PEOPLE = ("<think>", "</think>", "<image>")  # added tokens that do not show a rendered prompt


def tokens_of_templates(added_tokens: Collection[str]) -> list[str]:
    """List the tokens that show that a chat template has already rendered a text."""
    return [token for token in added_tokens if token.strip() and token not in _WRITTEN_BY_PEOPLE]


def resolve_as_chat(source: Source, added_tokens: Collection[str]) -> Source:
    """Settle `as_chat: auto` for a model that has a chat template.

    The strings are chats if most prompts would run into their answers when joined, or if they are to get a system
    prompt. The source's first rows decide for all, so that neither the seed nor the hold-out matters.
    """
    if source.config.as_chat != "auto" or not len(source.groups):
        return source
    if not all("prompt" in file_format.kind.parts and file_format.kind.answers for file_format in source.formats):
        return source
    file, group, _ = source.groups[0].tolist()
    file_format = source.formats[file]
    first_rows = next(source.file(file).read(group, source.columns(file)), None)
    if not first_rows:
        return source
    prompt_column = file_format.columns.get("prompt", "prompt").lower()
    is_question = "prompt" not in prompt_column and "prefix" not in prompt_column
    template_tokens = tokens_of_templates(added_tokens)

    def needs_template(row: Record) -> bool | None:
        prompt = row.get("prompt")
        answer = row[file_format.kind.answers[0]]
        if file_format.kind.lists_answers:
            answer = answer[0]
        if not isinstance(prompt, str) or type(answer) not in (str, int, float):
            return None
        is_rendered = any(token in prompt for token in template_tokens)
        if is_rendered:
            return False
        return bool(file_format.system_prompt) or run_together(prompt, str(answer), is_question)

    results = source.rows(file, first_rows.batch.slice(0, _ROWS_AT_ONCE)).map(needs_template)
    votes = [result for result in results if result is not None and not isinstance(result, Problem)]
    return source.with_formats(as_chat=True) if 2 * sum(votes) > len(votes) else source


def refuse_blank_answers(source: Source, sample: Sample) -> None:
    """Refuse a source whose answer is empty in every sampled row. The model would learn only to stop."""
    always_blank: set[str] | None = None
    row_count = 0
    for chunk in sample.chunks:
        file_format = source.formats[chunk.file]
        if not file_format.kind.answers:
            return
        for start in range(0, len(chunk.kept), _ROWS_AT_ONCE):
            rows = source.rows(chunk.file, chunk.rows.batch.take(chunk.kept[start : start + _ROWS_AT_ONCE]))
            for parts in file_format.kind.blank_answers(rows):
                columns = {file_format.columns[part] for part in parts}
                always_blank = columns if always_blank is None else always_blank & columns
                row_count += 1
                if not always_blank:
                    return
    if always_blank and row_count > 1:
        raise PackingError(
            f"The answer in '{min(always_blank)}' is empty in all {row_count:,} sampled rows of {source.config.path}. "
            "If the answers are in another column, name it in the source's `columns`."
        )
