"""Reading what has been stored, and upgrading it if an earlier release wrote it. No other module knows of those.

Release 0.1.0 stored format 1, with one of two streams in it:

- Stream 2 (commit 239e330) is today's stream. Only the layout of the JSON has changed, and the same batches follow.
  The exception is preference pairs, which paid for their prompt twice, so that fewer went into a pack. There the
  stream goes on as a branch does, with the rows of the current block that had not been read.
- Stream 1 (commit 1c6b19a, and the runs that 239e330 continued) read the rows in another order. It divided each epoch
  into windows, and had read every row before the current window. So the stream goes on from that window's start:
  no row is lost, and the rows of that window which had been read come twice.

Each upgrade turns JSON values into the JSON values of today's format, and needs no data file.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from packing.checkpoint.record import FORMAT_VERSION, BatchesState, PackProgress, Record, StoredForm
from packing.core.errors import PackingError
from packing.core.stages import value_at
from packing.stream.cursor import Bookmark
from packing.stream.fingerprint import UNKNOWN_CODE
from packing.stream.settings import Conventions

Json = dict[str, Any]
Form = TypeVar("Form", bound=StoredForm)

# With these, the held-out rows, the places in each file and the meaning of `auto` stay as they were.
_STREAM_2_CONVENTIONS = Conventions(
    holdout_by="content",
    strict_splits=False,
    assumed_encoding="cp1252",
    markdown_unit="line",
    strict_rows=False,
    auto_groups=False,
)
_STREAM_1_CONVENTIONS = replace(
    _STREAM_2_CONVENTIONS, auto_packer="best_fit", auto_splits_chats=False, holdout_by="place", streams_shards=False
)
_STREAM_1_START: Json = {"epoch": 0, "remainders": {}}  # the origin of a stream that is not a branch

# 239e330 saved each of these `train` keys for every objective, though it let only the listed ones use it.
_OBJECTIVES_BY_OPTION = {
    "beta": ("dpo", "ipo", "orpo", "simpo"),
    "label_smoothing": ("dpo", "simpo"),
    "sft_weight": ("dpo", "ipo", "simpo"),
    "simpo_gamma": ("simpo",),
    "loss_weighting": ("sft",),
    "z_loss": ("sft",),
}

OTHER_ORDER = (
    "This stream began with an earlier release, which read the rows in another order. It goes on from each source's "
    "place: no row is lost, at most a window of rows comes twice, and held-out rows stay held out."
)
PAIRS_PACKED_ANEW = (
    "This stream began with an earlier release, which counted a pair's prompt twice. A pack now holds more pairs, so "
    "an epoch has fewer steps, and may end before the learning rate has decayed. It goes on from each source's place, "
    "and no row is lost."
)
TRAINED_BEFORE_UPGRADE = (
    "was trained by an earlier release, which read the rows in an order that this one cannot replay. Trace it with "
    "packing 0.1.0 (commit 239e330). If a later release has resumed the run, give 0.1.0 a copy of the run's folder "
    "without the checkpoints that the later one saved."
)
UNCHECKED_ROW_FUNCTION = (
    "An earlier release saved this stream, so its row function (transform) cannot be checked for changes this time. "
    "It is taken to be the same."
)
PACKED_AGAIN = (
    "These packs were begun by an earlier release, which filled them with other rows. "
    "They are made again from the start, so that no row comes twice."
)


def read_record(stored: Json) -> Record:
    return _read(Record, stored, _upgrade_record)


def read_batches_state(stored: Json) -> BatchesState:
    return _read(BatchesState, stored, _upgrade_batches_state)


def read_pack_progress(stored: Json) -> PackProgress:
    return _read(PackProgress, stored, _upgrade_pack_progress)


def _read(form: type[Form], stored: Json, upgrade: Callable[[Json], Json]) -> Form:
    """Parse JSON values of any release up to this one. Raises ValueError if they are damaged or from a newer one."""
    try:
        version = stored["format_version"]
        if version == 1:
            stored = upgrade(stored)
        elif version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this release reads versions up to {FORMAT_VERSION}")
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is incomplete ({type(error).__name__}: {error})") from error
    return form.model_validate(stored)


def upgrade_config(config: Json) -> Json:
    """Give a saved config today's keys. It is a record's, or a run's resolved.yaml."""
    data = {key: value for key, value in config["data"].items() if key != "stream_version"}
    train = dict(config["train"])
    if "objective" not in train:  # 1c6b19a had only this one
        train |= {"objective": "sft", "z_loss": 0.0}
    if "stream_version" in config["data"]:  # only 239e330 saved this key
        for option, objectives in _OBJECTIVES_BY_OPTION.items():
            if train["objective"] not in objectives:
                train.pop(option, None)
    return config | {"data": data, "train": train}


def refuse_step_of_other_stream(line: Json, next_line: Json | None) -> None:
    """Refuse to trace a line of metrics.jsonl that stream 1 wrote.

    Such a line has no bookmarks. Nor has a run's first line under today's stream, so there the second line tells.
    """
    if "mixture" in line:
        return
    if line["step"] > 1 or (next_line and "mixture" not in next_line):
        raise PackingError(f"Step {line['step']} {TRAINED_BEFORE_UPGRADE}")


def _upgrade_record(old: Json) -> Json:
    stream = old["stream"]
    config = upgrade_config(old["config"])
    schedule = old["schedule"]
    if stream["version"] == 1:
        cursor = _cursor_of_stream_1(old["cursor"], stream, old["origin"], old["positions"])
        origin = cursor  # today's stream begins here, as it does in a branch
        schedule = schedule | {"fixed": True}  # today's estimate of its length would give other learning rates
    else:
        cursor = _cursor_of_stream_2(old["cursor"])
        origin = _cursor_of_stream_2(old["origin"])
        if _has_other_pairs(stream):
            cursor = _at_unread_rows(cursor, stream)
            origin = cursor
            schedule = schedule | {"fixed": True}
    return old | {
        "cursor": cursor,
        "origin": origin,
        "stream": _upgrade_fingerprint(stream),
        "schedule": schedule,
        "model": _upgrade_model(old["model"], config["model"]["lora"]),
        "config": config,
        "notices": _notices(stream, OTHER_ORDER if stream["version"] == 1 else PAIRS_PACKED_ANEW),
    }


def _upgrade_batches_state(old: Json) -> Json:
    stream = old["stream"]
    if stream["version"] == 1:
        cursor = _cursor_of_stream_1(old["cursor"], stream, _STREAM_1_START, window_starts=None)
    else:
        cursor = _cursor_of_stream_2(old["cursor"])
    return old | {"cursor": cursor, "stream": _upgrade_fingerprint(stream), "notices": _notices(stream, OTHER_ORDER)}


def _upgrade_pack_progress(old: Json) -> Json:
    stream = old["stream"]
    progress = old | {"stream": _upgrade_fingerprint(stream), "notices": _notices(stream, PACKED_AGAIN)}
    if stream["version"] == 2 and not _has_other_pairs(stream):
        return progress | {"cursor": _cursor_of_stream_2(old["cursor"])}
    # A packed dataset must have each row exactly once, so no part file is kept.
    names = [source["name"] for source in stream["sources"]]
    start = {"source_tokens": dict.fromkeys(names, 0), "counts": [{} for _ in names]}
    return progress | {"cursor": start, "parts": 0, "columns": []}


def _notices(stream: Json, for_other_batches: str) -> list[str]:
    notices = []
    if stream["version"] == 1 or _has_other_pairs(stream):
        notices.append(for_other_batches)
    if any(source["transform"] for source in stream["sources"]):
        notices.append(UNCHECKED_ROW_FUNCTION)
    return notices


def _has_other_pairs(stream: Json) -> bool:
    """Tell whether the stream has pairs that are now packed in another way. Those that `pack` wrote are not."""
    formats = [json.loads(described) for source in stream["sources"] for described in source["format"]]
    return any(name == "preference" and "seq_lengths" not in columns for name, columns, *_ in formats)


def _at_unread_rows(cursor: Json, stream: Json) -> Json:
    """Move a cursor of stream 2 to the start of its block, and have each source skip the rows that had been read.

    A row function may have made several pairs of a row, of which only some had been read. Its rows all come again.
    """
    address = cursor["address"] | {"part": 0, "turn_in": None}
    if cursor.get("spans"):
        read = int.from_bytes(bytes.fromhex(cursor["read"]), "little")
        bookmarks = []
        for stored, span, source in zip(address["bookmarks"], cursor["spans"], stream["sources"], strict=True):
            read, read_of_source = divmod(read, 1 << span)
            bookmark = Bookmark(*stored)
            if not source["transform"]:
                bookmark = bookmark._replace(skip_hex=f"{bookmark.skip | read_of_source:x}")
            bookmarks.append(list(bookmark))
        address["bookmarks"] = bookmarks
    singles = _singles_left(stream["keys"], cursor["step"])
    return cursor | {"address": address, "pack": 0, "singles": singles, "spans": [], "read": "", "begun": ""}


def _singles_left(keys: Json, step: int) -> int:
    unpacked_steps_left: int = max(keys["train.unpacked_steps"] - step, 0)
    packs_per_step: int = value_at(keys["train.packs_per_step"], 0)
    return unpacked_steps_left * packs_per_step


def _upgrade_model(old: Json, lora: Json | None) -> Json:
    """Fill in what 1c6b19a did not record, with what it did."""
    model = {"digest": None, "new_tokens": old["fresh_tokens"]} | old
    # It loaded a multimodal model as transformers' causal class, and the saved tensors have that class's names.
    model["source"] = {"named_class": False} | old["source"]
    if lora and "adapter" not in old:
        settings = {key: lora[key] for key in ("rank", "alpha", "dropout", "targets")}
        model["adapter"] = settings | {"all_linear": True}
    return model


def _upgrade_fingerprint(old: Json) -> Json:
    is_stream_1 = old["version"] == 1
    readers = old.get("readers", {})  # 1c6b19a did not record these

    keys = dict(old["keys"])
    if "data.targets" in keys:  # the stream has chats
        # Stream 1 stored its own meaning of `auto` as "auto, as in an earlier release". The conventions now say that.
        keys["data.reasoning"] = readers.get("reasoning", "auto").partition(",")[0]

    sources = []
    for index, old_source in enumerate(old["sources"]):
        source = dict(old_source)
        if source["transform"]:  # its digest was computed in another way
            source["transform"] = UNKNOWN_CODE
        if readers:
            source["mapped_modifiers"], source["ignored_modifiers"] = readers["modifiers"][index]
        sources.append(source)

    conventions = _STREAM_1_CONVENTIONS if is_stream_1 else _STREAM_2_CONVENTIONS
    rates = None
    if not is_stream_1:
        rates = [{"place_bytes": place_bytes, "per_byte": per_byte} for place_bytes, per_byte in old["plan"]]
    return {
        "keys": keys,
        "conventions": asdict(conventions) | {"auto_seq_len": keys["data.seq_len"]},
        "tokenizer": old["tokenizer"],
        "template": old["template"],
        "processor": old.get("processor"),
        "turn_ends": readers.get("turn_ends"),
        "sources": sources,
        "rates": rates,
    }


def _cursor_of_stream_2(old: Json) -> Json:
    """Gather the address, which was stored in two parts and had "window" as its key for the stage."""
    old_address = old["address"]
    address = {"epoch": old_address["epoch"], "stage": old_address["window"], "block": old_address["block"]}
    cursor = old | {"address": address | old.get("mixture", {})}
    if old.get("spans"):
        cursor["begun"] = None  # its `read` also marks the rows that had only been begun
    return cursor


def _cursor_of_stream_1(old: Json, stream: Json, origin: Json, window_starts: dict[str, int] | None) -> Json:
    """Make a cursor with the old one's counters, that stands where its window began.

    `origin` says where the run or the branch began. `window_starts` has each source's position at the window's start.
    A `Batches` state did not store those, so they are worked out. Stream 1 then moved them to the nearest edge of a
    row group, whereas today's stream goes back to the edge before: that can repeat one more row group, but loses none.
    """
    epoch = old["address"]["epoch"]
    window = old["address"]["window"]
    keys = stream["keys"]
    # Unshuffled sources without weights were read one after another, each in windows of its own.
    one_after_another = not keys["data.shuffle"] and stream["sources"][0]["weight"] is None

    positions = []
    first_window = 0
    epoch_windows = 0
    for source, (first_epoch_places, places_per_epoch, windows) in zip(stream["sources"], stream["plan"], strict=True):
        if epoch == origin["epoch"]:  # a branch's first epoch is what its parent had left of one
            places_before = 0
            epoch_places = first_epoch_places
        else:
            places_before = first_epoch_places + (epoch - origin["epoch"] - 1) * places_per_epoch
            epoch_places = places_per_epoch
        remainder = origin["remainders"].get(source["name"])
        if window_starts is None:
            windows_read = min(max(window - first_window, 0), windows)
            first_unread = _position(remainder, places_before + epoch_places * windows_read // windows)
        else:
            first_unread = window_starts[source["name"]]
        positions.append({"first_unread": first_unread, "epoch_start": _position(remainder, places_before)})

        epoch_windows = first_window + windows
        if one_after_another:
            first_window += windows

    return old | {
        "address": {"epoch": epoch},
        "pack": 0,
        "singles": _singles_left(keys, old["step"]),
        "epoch_part": window / epoch_windows,
        "positions": positions,
    }


def _position(remainder: Json | None, places: int) -> int:
    """Return where a source stood once a stream had read this many places of it.

    A branch read only the `remainder` that its parent had left: all from a start on, but for some holes.
    """
    if remainder is None:
        return places
    position: int = remainder["start"] + places
    for hole_start, hole_stop in remainder["holes"]:
        if hole_start > position:
            break
        position += hole_stop - hole_start
    return position
