"""One mapping of the original config: reading its values, and recording what becomes of each key."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from packing.config.foreign_keys import counterpart_of
from packing.core.errors import PackingError
from packing.porting.port import Entry, Fate, Port, shown

_FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_UNKNOWN = "The converter does not know this key. Whatever it did is not done here."
_TYPO_LIKENESS = 0.85  # both trainers have so many keys that an unknown one is often a little like another


@dataclass(frozen=True)
class OtherKeys:
    """The keys that set nothing here. The first two tables are by globs, which spaces separate."""

    not_needed: Mapping[str, str] = field(default_factory=dict)  # why the trained model is the same without it
    not_carried: Mapping[str, str] = field(default_factory=dict)  # what changes
    # The value at which a key of `not_carried` asks for what happens here anyway. If it is not listed, that is false.
    harmless: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: "OtherKeys") -> "OtherKeys":
        return OtherKeys(
            not_needed={**self.not_needed, **other.not_needed},
            not_carried={**self.not_carried, **other.not_carried},
            harmless={**self.harmless, **other.harmless},
        )

    def judge(self, key: str, value: Any) -> Entry | None:
        """Say what becomes of a key, or return None if no table has it."""
        if change := _look_up(self.not_carried, key):
            is_harmless = value == self.harmless[key] if key in self.harmless else value is False
            if is_harmless:
                return Entry(Fate.NOT_NEEDED, value, "With this value it changes nothing.")
            return Entry(Fate.NOT_CARRIED, value, change)
        if reason := _look_up(self.not_needed, key):
            return Entry(Fate.NOT_NEEDED, value, reason)
        return None


def _look_up(table: Mapping[str, str], key: str) -> str | None:
    return next((note for globs, note in table.items() if any(fnmatchcase(key, glob) for glob in globs.split())), None)


class Keys:
    """A mapping of the original, such as the whole file or one dataset. An empty value counts as an absent key."""

    def __init__(self, port: Port, values: dict[str, Any], prefix: str = "") -> None:
        self.port = port
        self.values = values
        self.prefix = prefix
        self.looked_for: set[str] = set()  # the keys that the converter has asked for, given or not

    # Reading

    def __contains__(self, key: str) -> bool:
        self.looked_for.add(key)
        return self.values.get(key) not in (None, "", [], {})

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def first_of(self, *keys: str) -> str:
        """Return the first of a key's spellings that is given, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def error(self, key: str, problem: str) -> PackingError:
        return PackingError(f"Cannot convert {self.port.original}: {self.prefix}{key} {problem}.")

    def number(self, key: str, default: float = 0) -> float:
        """Read a number from 0. YAML reads `1e-4` as text, and both trainers accept that."""
        value = self.get(key, default)
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise self.error(key, f"should be a number from 0, not {shown(value)}")
        return int(number) if number.is_integer() else number

    def count(self, key: str, default: int = 1) -> int:
        """Read a whole number from 1."""
        number = self.number(key, default)
        if not isinstance(number, int) or number < 1:
            raise self.error(key, f"should be a whole number from 1, not {shown(self.get(key))}")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        word = str(self.get(key, default)).strip().lower()
        if word not in _FLAG_WORDS:
            raise self.error(key, f"should be true or false, not {shown(self.get(key))}")
        return _FLAG_WORDS[word]

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        if isinstance(value, dict | list):
            raise self.error(key, "should be a single value")
        return "no" if value is False else str(value)  # YAML reads `eval_strategy: no` as false

    def names(self, key: str, separator: str | None = None) -> list[str]:
        """Read a list of names, or one name, or names that `separator` joins."""
        value = self.get(key, [])
        if isinstance(value, str) and separator:
            return [name.strip() for name in value.split(separator) if name.strip()]
        entries = value if isinstance(value, list) else [value]
        if any(isinstance(entry, dict | list) for entry in entries):
            raise self.error(key, "should be a list of names")
        return [str(entry) for entry in entries if entry is not None]

    def section(self, key: str) -> "Keys":
        """Read a mapping. An absent one is empty."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.error(key, f"should hold keys with their values, not {shown(values)}")
        return Keys(self.port, values, f"{self.prefix}{key}.")

    def sections(self, key: str) -> list["Keys"]:
        """Read a list of mappings."""
        entries = self.get(key, [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.error(key, "should be a list whose entries have keys, as in `- path: data.jsonl`")
        return [Keys(self.port, entry, f"{self.prefix}{key}.{index}.") for index, entry in enumerate(entries)]

    # Recording. A later record of a key replaces an earlier one.

    def carry(self, key: str, ours: str, value: Any, difference: str = "") -> None:
        """Set our key. If the original lacks `key`, the value is its default."""
        self.port.set(ours, value)
        setting = f"{ours}: {shown(value)}"
        if difference:
            self.differs(key, f"{setting}. {difference}")
        else:
            self.explain(key, setting)

    def explain(self, key: str, note: str) -> None:
        """Record where the key went, or where its default did."""
        self._record(key, Fate.CARRIED if key in self else Fate.DEFAULT, note)

    def differs(self, key: str, note: str) -> None:
        """Record that the key, or its default, has a counterpart that does not do quite the same."""
        self._record(key, Fate.DIFFERS, note)

    def carried(self, key: str, note: str) -> None:
        """Record where the key went, if it is given."""
        if key in self:
            self._record(key, Fate.CARRIED, note)

    def not_carried(self, key: str, change: str) -> None:
        """Record what changes without the key, if it is given."""
        if key in self:
            self._record(key, Fate.NOT_CARRIED, change)

    def not_needed(self, key: str, reason: str) -> None:
        """Record why the trained model is the same without the key, if it is given."""
        if key in self:
            self._record(key, Fate.NOT_NEEDED, reason)

    def _record(self, key: str, fate: Fate, note: str) -> None:
        self.port.entries[self.prefix + key] = Entry(fate, self.get(key), note)

    def settle_rest(self, others: OtherKeys) -> None:
        """Account for every key below this mapping that has no record yet. One that nothing knows is not carried."""
        for key, value in self.values.items():
            self._settle(key, value, others)

    def _settle(self, key: str, value: Any, others: OtherKeys) -> None:
        entries = self.port.entries
        path = self.prefix + key
        if path in entries:
            return
        if value in (None, "", [], {}):
            entries[path] = Entry(Fate.NOT_NEEDED, None, "It is empty.")
            return

        children = {}
        if isinstance(value, dict):
            children = value
        elif isinstance(value, list):
            children = {str(index): entry for index, entry in enumerate(value)}
        is_partly_settled = any(recorded.startswith(f"{path}.") for recorded in entries)
        entry = None if is_partly_settled else others.judge(key, value)
        if entry:
            entries[path] = entry
        elif children and (is_partly_settled or isinstance(value, dict)):
            for name, child in children.items():
                self._settle(f"{key}.{name}", child, others)
        else:
            entries[path] = Entry(Fate.NOT_CARRIED, value, _UNKNOWN + self._hint(key))

    def _hint(self, key: str) -> str:
        """Name our key for one that some trainer has, or the absent key that an unknown one may be a typo of."""
        if ours := counterpart_of(key):
            return f" If it should count, see {ours}."
        absent = self.looked_for - self.values.keys()
        nearest = difflib.get_close_matches(key, sorted(absent), n=1, cutoff=_TYPO_LIKENESS)
        return f" Did you mean '{nearest[0]}'?" if nearest else ""
