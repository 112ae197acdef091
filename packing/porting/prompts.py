"""What both trainers know of prompts: Stanford Alpaca's preambles, and the names inside a chat's messages."""

from packing.formats.chat.conversation import ROLES
from packing.porting.keys import Keys

ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA_PREAMBLE_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)

_DETECTED = "This spelling is detected."


def carry_message_keys(keys: Keys, role_key: str, content_key: str) -> None:
    """Account for the keys that say where a message has its role and its text."""
    for key, known in ((role_key, ("role", "from")), (content_key, ("content", "value"))):
        if keys.text(key).lower() in known:
            keys.carried(key, _DETECTED)
        else:
            keys.not_carried(key, f"Messages need `{known[0]}` or `{known[1]}`. Rename it in the source's `transform`.")


def carry_role(keys: Keys, key: str, role: str) -> None:
    """Account for a key that lists a dataset's names for a role."""
    if all(ROLES.get(name.lower()) == ROLES.get(role, role) for name in keys.names(key)):
        keys.carried(key, _DETECTED)
    else:
        keys.not_carried(key, f"Such messages are not read as the role {role}. Rename it in the source's `transform`.")
