"""LLaMA-Factory's datasets: from the names in a config, through dataset_info.json, to sources."""

from pathlib import Path

from packing.core.errors import suggestion
from packing.porting.keys import Keys
from packing.porting.llama_factory.other_keys import DATASET_KEYS
from packing.porting.prompts import carry_message_keys, carry_role
from packing.porting.reading import read_mapping
from packing.porting.sources import Source, hub_path, write_sources

_INFO_FILE = "dataset_info.json"
_ENDINGS = (".json", ".jsonl", ".parquet", ".csv")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}
# Columns that are read here by their names alone, and there only if dataset_info.json lists them.
_READ_UNASKED = ("system", "tools", "history", "images", "weight")


class Catalog:
    """The datasets that a config can name."""

    def __init__(self, keys: Keys) -> None:
        port = keys.port
        self.folder_name = keys.text("dataset_dir", "data")
        self.file = port.find(f"{self.folder_name}/{_INFO_FILE}")
        beside_config = port.original.parent / _INFO_FILE
        if not self.file and self.folder_name != "ONLINE" and beside_config.is_file():
            self.file = beside_config
        self.folder = self.file.parent if self.file else port.find(self.folder_name) or Path(self.folder_name)
        self.entries = Keys(port, read_mapping(self.file)[0] if self.file else {}, prefix="dataset_info.")


def carry_datasets(keys: Keys, stage: str) -> None:
    """Set the sources, their mixture, and what is evaluated on."""
    if "dataset" not in keys and "tokenized_path" in keys:
        source = Source(keys.text("tokenized_path"), split="train")
        keys.carried("tokenized_path", "A source of token rows.")
        write_sources(keys, [source], [], size_key="val_size")
        return
    if not keys.names("dataset", separator=","):
        raise keys.error(
            "dataset", "is missing, so there is nothing to train on. A config for chat or export cannot be converted"
        )

    catalog = Catalog(keys)
    if catalog.file:
        keys.explain("dataset_dir", f"The datasets are described in {catalog.file}.")
    else:
        keys.carried("dataset_dir", "The sources' paths.")
    keys.not_needed("media_dir", "No dataset has images.")
    training = _sources_of(keys, "dataset", catalog, stage)
    evaluation = _sources_of(keys, "eval_dataset", catalog, stage)

    if "max_samples" in keys:
        rows = keys.count("max_samples")
        keys.carried("max_samples", f"The first {rows} rows of each source, by the slice in its `split`.")
        for source in training + evaluation:
            if "max_rows" in source.settings:  # the first rows of a random sample are a smaller one
                source.settings["max_rows"] = min(source.settings["max_rows"], rows)
            else:
                _keep_first_rows(keys, source, rows)
    _carry_mixture(keys, training)
    write_sources(keys, training, evaluation, size_key="val_size")


def _keep_first_rows(keys: Keys, source: Source, rows: int) -> None:
    if not all(end.isdecimal() for end in (source.start, source.stop) if end):
        source.settings["max_rows"] = rows
        keys.differs("max_samples", f"Of a slice in percent or from the end, max_rows takes {rows} random rows.")
        return
    stop = int(source.start or 0) + rows
    source.stop = str(min(stop, int(source.stop or stop)))


def _sources_of(keys: Keys, key: str, catalog: Catalog, stage: str) -> list[Source]:
    sources = []
    undescribed = []
    for name in keys.names(key, separator=","):
        if name in catalog.entries:
            sources.append(_described_source(keys, catalog.entries.section(name), catalog, stage))
        else:
            sources.append(_guessed_source(name, catalog))
            undescribed.append(name)

    ours = "data.sources" if key == "dataset" else "data.eval"
    if not undescribed:
        keys.carried(key, ours)
    elif catalog.folder_name == "ONLINE":
        keys.carried(key, f"{ours}, from the hub. Their formats are detected.")
    else:
        problem = f"{catalog.folder / _INFO_FILE} was not found."
        if catalog.file:
            problem = (
                f"{catalog.file} lacks {', '.join(undescribed)}.{suggestion(undescribed[0], catalog.entries.values)}"
            )
        keys.not_carried(
            key,
            f"{problem} So the paths in {ours} are guesses, and the columns are detected. Correct them, or convert "
            "again from the folder in which LLaMA-Factory ran.",
        )
    return sources


def _guessed_source(name: str, catalog: Catalog) -> Source:
    for ending in (*_ENDINGS, ""):
        file = catalog.folder / f"{name}{ending}"
        if file.exists():
            return Source(str(file))
    if catalog.folder_name == "ONLINE":
        source = Source(hub_path(name), split="train")
        source.ignore_columns(*_READ_UNASKED)
        return source
    if name.endswith(_ENDINGS):
        return Source(str(catalog.folder / name))
    if "/" in name:
        return Source(hub_path(name), split="train")
    return Source(str(catalog.folder / f"{name}.json"))


def _described_source(keys: Keys, info: Keys, catalog: Catalog, stage: str) -> Source:
    source = _locate(info, catalog)
    if "num_samples" in info:
        source.settings["max_rows"] = info.count("num_samples")
        info.differs("num_samples", "max_rows draws other rows, and repeats none if the dataset has fewer.")
    _carry_columns(info, source, stage)
    if "images" in info.section("columns"):
        _carry_image_size(keys)
    if "images" in info.section("columns") and not source.path.startswith("hf://"):
        media_dir = keys.text("media_dir", str(catalog.folder))
        source.settings["image_root"] = str(keys.port.find(media_dir) or media_dir)
        keys.carried("media_dir", "The source's `image_root`.")

    tags = info.section("tags")
    carry_message_keys(tags, role_key="role_tag", content_key="content_tag")
    for key, role in _ROLE_TAGS.items():
        carry_role(tags, key, role)
    info.settle_rest(DATASET_KEYS)
    return source


def _carry_image_size(keys: Keys) -> None:
    key = "image_max_pixels"
    pixels = keys.count(key, 768 * 768)
    if keys.text("template").startswith("qwen"):
        keys.carry(key, "data.processor_kwargs", {"max_pixels": pixels})
    else:
        keys.differs(key, f"Images are not shrunk to {pixels} pixels before the processor. See data.processor_kwargs.")


def _locate(info: Keys, catalog: Catalog) -> Source:
    """Make a source with the dataset's path, subset and split."""
    place_keys = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name")
    place_key = info.first_of(*place_keys)
    if place_key not in info:
        raise info.error("file_name", "is missing, and so is hf_hub_url")
    place = info.text(place_key)
    for key in place_keys:
        if key != place_key:
            info.not_needed(key, f"{place_key} is used.")

    is_on_hub = place_key.endswith("_hub_url")
    if is_on_hub:
        source = Source(hub_path(f"{place}/{info.text('folder')}".rstrip("/")))
    else:
        source = Source(place if place_key == "cloud_file_name" else str(catalog.folder / place))
    source.set_split(info.text("split", "train"))
    info.carried("split", "The source's `split`.")
    if not is_on_hub:  # all of a folder's files are read, whatever they are named
        source.split = "all" if Path(source.path).is_dir() else ""
    elif "subset" in info:
        source.settings["subset"] = info.text("subset")
    for key in ("subset", "folder"):
        if is_on_hub:
            info.carried(key, "The source's `path` and `subset`.")

    if place_key in ("ms_hub_url", "om_hub_url"):
        info.not_carried(place_key, "Only the Hugging Face hub is read, and may lack this name. Download the files.")
    elif place_key != "script_url":
        info.carried(place_key, f"A source: {source.path}")
    return source


def _carry_columns(info: Keys, source: Source, stage: str) -> None:
    columns = info.section("columns")
    is_chat = info.text("formatting", "alpaca") != "alpaca"
    info.carried("formatting", "The source's `format` and `columns`.")
    info.carried("ranking", "train.objective says whether rows are pairs.")

    parts = {"system": "system", "tools": "tools", "images": "images"}  # ours, by LLaMA-Factory's names
    if stage == "pt":
        row_format = "text"
        parts = {"prompt": "text"}
        source.map_column("text", columns.text("prompt", "instruction"))
    elif is_chat and columns.text("messages") == "messages":
        row_format = "messages"
        parts["messages"] = "messages"
    elif is_chat:
        row_format = "sharegpt"
        parts["messages"] = "conversations"
    else:
        row_format = "alpaca"
        parts |= {"prompt": "instruction", "query": "input", "history": "history"}
        if stage in ("sft", "kto"):
            parts["response"] = "output"
    if stage in ("dpo", "orpo", "rm"):
        parts |= {"chosen": "chosen", "rejected": "rejected"}
        if not is_chat:
            source.settings["as_chat"] = True  # `auto` may join a prompt that ends in a line break to its answers
    elif stage == "kto":
        parts["kto_tag"] = "label"
    else:
        source.settings["format"] = row_format

    read_columns = []
    for key, part in parts.items():
        if key in columns:
            source.map_column(part, columns.text(key))
            read_columns.append(columns.text(key))
            columns.carried(key, "The source's `columns`.")
    unread = ["weight"] if stage == "pt" else list(_READ_UNASKED)
    if row_format == "alpaca" and columns.values:  # once `columns` is given, `query` has no default
        unread.append("input")
    source.ignore_columns(*(column for column in unread if column not in read_columns))


def _carry_mixture(keys: Keys, sources: list[Source]) -> None:
    if keys.text("mix_strategy", "concat") == "concat" or len(sources) == 1:
        keys.carried("mix_strategy", "An epoch has every row once.")
        keys.not_needed("interleave_probs", "The original does not interleave either.")
        return
    try:
        weights = [float(weight) for weight in keys.names("interleave_probs", separator=",")] or [1.0] * len(sources)
    except ValueError:
        weights = []
    if len(weights) != len(sources):
        raise keys.error("interleave_probs", f"should have a number for each of the {len(sources)} datasets")
    for source, weight in zip(sources, weights, strict=True):
        source.settings["weight"] = weight
    note = "Each source's `weight`. It is a share of tokens and not of rows. `packing inspect` shows an epoch's passes."
    keys.differs("mix_strategy", note)
    if "interleave_probs" in keys:
        keys.differs("interleave_probs", note)
