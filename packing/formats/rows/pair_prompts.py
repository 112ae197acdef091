"""The prompt of a preference pair. Datasets keep it in several columns, and often in the answers too."""

from packing.formats.chat.cells import as_text, is_list_of_parts
from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.prompts import (
    add_input,
    are_within,
    beside_another_prompt,
    is_input_missing,
    opens_a_chat,
    texts_in,
)
from packing.formats.modifiers import is_filled
from packing.formats.rows.alpaca import read_question
from packing.formats.rows.prompt_completion import add_text_or_turns
from packing.sources.records import BadRow, Record

_TURN_LISTS = ("conversations", "messages")  # parts that may hold it as a list of turns
QUESTIONS = ("instruction", "question")  # parts that may hold it as Alpaca does
PROMPT_PARTS = ("prompt", *_TURN_LISTS, *QUESTIONS, "input")


def read_prompts(row: Record, sides: list[Chat]) -> dict[str, Chat]:
    """Read each prompt that the row's columns hold, by its part. `sides` are the messages of the two answers."""
    prompts = {}
    if "prompt" in row:
        prompts["prompt"] = add_text_or_turns(Chat(), row["prompt"], part="prompt", role="user")
    for part in _TURN_LISTS:
        if part in row:
            prompts[part] = _without_answer(add_turns(Chat(), row[part], part), sides)

    questions = {}
    for part in QUESTIONS:
        if isinstance(row.get(part), list) and not is_list_of_parts(row[part]):
            prompts[part] = add_turns(Chat(), row[part], part)
        elif part in row:
            questions[part] = as_text(row[part], part)
    prompts = {part: chat for part, chat in prompts.items() if _has_text(chat)}

    if questions or (not prompts and "input" in row):
        chat = read_question(row, list(dict.fromkeys(questions.values())))
        if _has_text(chat):
            prompts[next(iter(questions), "input")] = chat
    elif is_filled(row.get("history")):
        raise BadRow("'history' has no place beside a prompt or a list of messages")
    return prompts


def choose_prompt(row: Record, prompts: dict[str, Chat], sides: list[Chat]) -> Chat:
    """Give the messages that go before both answers: the prompt that holds all the others, or none if the answers do.

    Its `omitted` names the columns whose text is then in neither side.
    """
    in_answers = []
    if all(map(opens_a_chat, sides)):  # UltraFeedback has a prompt, and yet each answer is the whole chat
        in_answers = texts_in(*sides)
        prompts = {part: chat for part, chat in prompts.items() if not are_within(texts_in(chat), in_answers)}

    def unused_beside(prompt: Chat) -> list[str]:
        others = {part: chat for part, chat in prompts.items() if chat is not prompt}
        return [part for part, chat in others.items() if not are_within(texts_in(chat), texts_in(prompt))]

    if in_answers:
        candidates = [chat for chat in prompts.values() if _can_precede(chat, in_answers)]
    else:  # a chat that ends in a third answer is no prompt, if there is another
        unanswered = [
            chat
            for part, chat in prompts.items()
            if part not in _TURN_LISTS or chat.messages[-1]["role"] != "assistant"
        ]
        candidates = unanswered or list(prompts.values())
    prompt = min(candidates, key=lambda chat: len(unused_beside(chat)), default=Chat())
    prompt.omitted = tuple(map(beside_another_prompt, unused_beside(prompt)))
    if is_input_missing(row.get("input"), in_answers):
        add_input(prompt, row["input"])
    return prompt


def _can_precede(prompt: Chat, in_answers: list[str]) -> bool:
    """Tell whether messages can go before whole chats, as a system message or earlier exchanges can."""
    questions = [message["content"] for message in prompt.messages if message["role"] == "user"]
    if not questions:
        return True
    return prompt.messages[-1]["role"] != "user" and not are_within(questions[-1:], in_answers)


def _has_text(chat: Chat) -> bool:
    return any(text.strip() for text in texts_in(chat))


def _without_answer(chat: Chat, sides: list[Chat]) -> Chat:
    """Take one of the pair's answers from the end of a column's messages, if it is there."""
    for side in sides:
        if side.messages and chat.messages[-len(side.messages) :] == side.messages:
            return chat.part(0, -len(side.messages))
    return chat
