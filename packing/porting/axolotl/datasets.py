"""axolotl's datasets: where their rows lie, which of them are taken, and the settings that span them."""

import copy
import os
import re

from packing.porting.axolotl.other_keys import DATASET_KEYS
from packing.porting.axolotl.prompts import carry_type
from packing.porting.axolotl.templates import carry_chat_template
from packing.porting.keys import Keys
from packing.porting.sources import Source, hub_path, write_sources

_FILE_LOADERS = ("json", "parquet", "csv", "text", "arrow")  # as a `path`, with the files in `data_files`
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|txt|arrow)(\.\w+)?$")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}


def carry_datasets(keys: Keys) -> None:
    """Set the `data` section, apart from the packer and the seed."""
    is_pretraining = "pretraining_dataset" in keys
    datasets = _pretraining_datasets(keys) if is_pretraining else keys.sections("datasets")
    if not datasets:
        raise keys.error("datasets", "is missing, so there is nothing to train on")
    test_datasets = keys.sections("test_datasets")

    training = [source for dataset in datasets for source in _sources_of(dataset, "train", is_pretraining)]
    evaluation = [source for dataset in test_datasets for source in _sources_of(dataset, "test", is_pretraining=False)]
    write_sources(keys, training, evaluation, size_key="val_set_size")
    keys.carry("sequence_len", "data.seq_len", keys.count("sequence_len", 512))
    _carry_overlong(keys, training)
    carry_chat_template(keys, datasets + test_datasets)
    _carry_targets(keys, training)
    for key in ("shuffle_merged_datasets", "shuffle_before_merging_datasets"):
        keys.carried(key, "The rows of all sources are shuffled together.")
    if not keys.flag("shuffle_merged_datasets", True):
        keys.not_carried("shuffle_merged_datasets", "Rows are shuffled, unless you set data.shuffle: false.")
    for dataset in datasets + test_datasets:
        dataset.settle_rest(DATASET_KEYS)


def _pretraining_datasets(keys: Keys) -> list[Keys]:
    key = "pretraining_dataset"
    keys.not_carried("datasets", f"Only {key} is trained on, as in the original.")
    if isinstance(keys.get(key), str):
        keys.carried(key, "data.sources")
        return [Keys(keys.port, {"path": keys.text(key)}, f"{key}.")]
    first, *others = keys.sections(key)
    for dataset in others:
        for name in dataset.values:
            dataset.not_carried(name, f"axolotl reads only the first entry of {key}. Add this one to data.sources.")
    return [first]


def _sources_of(dataset: Keys, default_split: str, is_pretraining: bool) -> list[Source]:
    """Make a source for each of a dataset's files, subsets and splits."""
    if "path" not in dataset:
        raise dataset.error("path", "is missing")
    rows = Source(path="")
    carry_type(dataset, rows, is_pretraining)

    sources = []
    for path, is_dataset in _paths_of(dataset, default_split):
        subsets = dataset.names("name") if is_dataset else []
        for subset in subsets or [""]:
            for split in dataset.text("split").split("+"):
                source = Source(path, settings=copy.deepcopy(rows.settings))
                source.set_split(split)
                if not is_dataset:  # `datasets` calls any file that it is handed "train"
                    source.split = "all" if "*" in path else ""
                elif not source.split and (path.startswith("hf://") or default_split == "train"):
                    source.split = default_split
                if subset:
                    source.settings["subset"] = subset
                if "revision" in dataset and path.startswith("hf://"):
                    source.settings["revision"] = dataset.text("revision")
                    dataset.carried("revision", "The source's `revision`.")
                sources.append(source)
    dataset.carried("name", "The source's `subset`, unless files are named.")
    dataset.carried("split", "The source's `split`.")
    _carry_part(dataset, sources)
    return sources


def _paths_of(dataset: Keys, default_split: str) -> list[tuple[str, bool]]:
    """List a dataset's paths, each with whether it is a whole dataset with splits, as against files."""
    port = dataset.port
    path = dataset.text("path")
    local_path = port.find(path)
    is_file = bool(_DATA_FILE.search(path)) and not (local_path and local_path.is_dir())
    is_on_hub = not local_path and not is_file and bool(_HUB_NAME.fullmatch(path))
    location = hub_path(path) if is_on_hub else str(local_path or path)

    files = _data_files(dataset, default_split)
    dataset.carried("path", f"A source: {location}")
    if files and not is_file:
        dataset.carried("data_files", "A source for each.")
        if is_on_hub:
            return [(f"{location}/{file}", False) for file in files]
        dataset.carried("path", "The sources are its data_files.")
        if local_path and path not in _FILE_LOADERS:
            files = [str(local_path / file) if (local_path / file).exists() else file for file in files]
        return [(str(port.find(file) or file), False) for file in files]

    if path.startswith(("http://", "https://")):
        dataset.not_carried("path", "A web address cannot be a source. Download the file, and set the source's `path`.")
    elif not (local_path or is_on_hub or "://" in path):
        dataset.differs("path", "It was not found from here. A dataset on the hub is hf://datasets/OWNER/NAME.")
    return [(location, not (is_file or os.path.isfile(location)))]


def _data_files(dataset: Keys, default_split: str) -> list[str]:
    if isinstance(dataset.get("data_files"), dict):  # by split
        split = dataset.text("split", default_split).partition("[")[0]
        return dataset.section("data_files").names(split)
    return dataset.names("data_files")


def _carry_part(dataset: Keys, sources: list[Source]) -> None:
    """Carry the keys that take only some of a dataset's rows."""
    skipped_rows = int(dataset.number("skip"))
    share = min(dataset.number("weight", 1), 1) / dataset.count("shards")
    if any(source.start or source.stop for source in sources) and (skipped_rows or share < 1):
        for key in ("skip", "weight", "shards", "shards_idx"):
            dataset.not_carried(key, "All rows of the split's slice are trained on. Narrow the slice, or set max_rows.")
        return

    for key in ("skip", "weight", "shards"):
        dataset.carried(key, "The slice in the source's `split`.")
    if skipped_rows:
        sources[0].start = str(skipped_rows)
    if share < 1:
        percent = f"{max(round(100 * share), 1)}%"
        for source in sources:
            source.stop = percent
        for key in ("weight", "shards", "shards_idx"):
            if key in dataset:
                note = (
                    f"The source has the first {percent} of the rows, not random ones. max_rows draws a random sample."
                )
                dataset.differs(key, note)


def _carry_overlong(keys: Keys, sources: list[Source]) -> None:
    key = "excess_length_strategy"
    strategy = keys.text(key, "drop").lower()
    if strategy not in _OVERLONG:
        raise keys.error(key, f"should be one of {', '.join(_OVERLONG)}, not {strategy}")
    if "pretraining_dataset" in keys:
        keys.carry(key, "data.overlong", "split", "The pieces of a long text do not overlap, as axolotl's may.")
    elif all(source.is_text for source in sources):
        keys.carry(key, "data.overlong", "split")
    elif any(source.is_text for source in sources):
        difference = (
            f"Long texts are split, as in the original. Other long rows are truncated, where it would {strategy}."
        )
        keys.carry(key, "data.overlong", "auto", difference)
    else:
        keys.carry(key, "data.overlong", _OVERLONG[strategy])


def _carry_targets(keys: Keys, sources: list[Source]) -> None:
    key = "train_on_inputs"
    if not keys.flag(key):
        keys.carried(key, "Prompts have no loss by default.")
    elif keys.port.objective != "sft":
        keys.not_carried(key, "This objective scores only the answers.")
    else:
        has_chats = any(source.settings.get("format") in ("messages", "sharegpt") for source in sources)
        keys.carry(key, "data.targets", "all", "The headers of a chat's turns are targets too." if has_chats else "")
