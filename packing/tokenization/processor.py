"""The model's own processor: the tokens that stand for an image, and its pixels."""

import functools
import inspect
import json
import pickle
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packing.core.errors import PackingError, brief, suggestion
from packing.core.image_spans import PIXELS, Image, ImageSetup
from packing.sources.base import BadRow, digest_of
from packing.tokenization.pretrained import Pretrained, load

_KEY = "data.processor_kwargs"
_AS_BYTES = {"do_rescale": False, "do_normalize": False}
_OF_TEXT = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}
_FRAME = [f"{name}_token_id" for name in ("vision_start", "vision_end", "boi", "eoi")]
_SAMPLES: Any = (((84, 56), {"do_image_splitting": False}), ((224, 56), {}))  # sizes that make few tiles


def takes_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")


@dataclass(frozen=True)
class Processor:
    """It always resizes with Pillow, so that pixels do not depend on whether a node has torchvision."""

    pickled: bytes  # so that a process which only passes it on imports neither transformers nor torch
    options: dict[str, Any]
    token: int  # the placeholder
    mark: str  # what a chat template writes for an image
    frame: tuple[int, ...]  # the ids that open and close one
    framed_mark: str  # for a template that knows no images
    settings: str  # the image processor's, as JSON
    setup: ImageSetup = None  # type: ignore[assignment]

    @functools.cached_property
    def own(self) -> Any:
        return pickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {key: each for key, each in vars(self).items() if key not in ("own", "measure")}

    @property
    def digest(self) -> str:
        """Of what it makes, and so not of how a library version spells its settings."""
        made = [[each.text, each.values] for each in self.setup.samples]
        return digest_of(json.dumps([made, self.measure((1999, 1501)).text, self.options], sort_keys=True).encode())

    @functools.cached_property
    def measure(self) -> Any:
        """What an image of this width and height becomes, less its key and pixels. A blank one stands for it."""
        import PIL.Image

        @functools.lru_cache(1 << 12)
        def measure(size: tuple[int, int]) -> Image:
            return replace(self(PIL.Image.new("RGB", size), resample=PIL.Image.Resampling.NEAREST), inputs={})

        return measure

    def __call__(self, image: Any, **options: Any) -> Image:
        text, tokens, arrays = self._process(image, _AS_BYTES | options)
        inputs = {name: _compact(each, np.uint8 if name == PIXELS else None) for name, each in arrays.items()}
        return Image(0, text, tokens, inputs[PIXELS].size, inputs=inputs)

    def _process(self, image: Any, options: dict[str, Any]) -> tuple[str, int, dict[str, np.ndarray]]:
        try:
            made = self.own(
                images=[[image]],
                text=[self.mark],
                images_kwargs=self.options | options,
                return_text_replacement_offsets=True,
            )
        except ValueError as error:
            raise BadRow("the model's processor refuses an image", brief(error)) from None
        arrays = {name: np.asarray(each) for name, each in made.items() if name not in _OF_TEXT}
        return made["text_replacement_offsets"][0][0]["replacement"], made["input_ids"][0].count(self.token), arrays


def _compact(array: np.ndarray, kind: Any) -> np.ndarray:
    """A mask of pixels comes as 8 bytes for each."""
    return array.astype(
        kind or (bool if array.size > 1 << 8 and array.min() >= 0 and array.max() <= 1 else array.dtype)
    )


def load_processor(pretrained: Pretrained, options: dict[str, Any]) -> Processor:
    try:
        import PIL.Image
    except ImportError:
        raise PackingError("The data has images, which need Pillow: install this package with its `images` extra.")  # noqa: B904
    config, tokenizer = pretrained.config, pretrained.tokenizer
    try:
        own = _build(pretrained, options)
        frame = [getattr(config, name, None) for name in _FRAME]
        opening, closing = (tokenizer.decode([each]) if each is not None else "" for each in frame[:2])
        processor = Processor(
            pickle.dumps(own),
            options,
            config.image_token_id,
            str(own.image_token),
            tuple(each for each in frame if each is not None),
            f"{opening}{own.image_token}{closing}",
            own.image_processor.to_json_string(),
        )
        return replace(processor, setup=_setup(processor, PIL.Image))
    except PackingError:
        raise
    except Exception as error:  # a processor may raise anything
        reason = error.problem if isinstance(error, BadRow) else f"{type(error).__name__}: {brief(error)}"
        blamed = f"with this {_KEY}, " * bool(options)
        raise PackingError(f"Images are unsupported for {pretrained.source.name}: {blamed}{reason}") from None


def _build(pretrained: Pretrained, options: dict[str, Any]) -> Any:
    """Without its parts for video and sound, which need further libraries."""
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    source = pretrained.source
    where = {"revision": source.revision}
    known = load(AutoImageProcessor, "model.name", source.name, backend="pil", **source.options)
    valid = set(known.valid_kwargs.__annotations__) - {*_AS_BYTES, "return_tensors", "return_row_col_info", "device"}
    for name in options.keys() - valid:
        hint = suggestion(name, valid) or f" It has {', '.join(sorted(valid))}."
        raise PackingError(f"{_KEY}: {type(known).__name__} has no option '{name}'.{hint}")
    settings = transformers.ProcessorMixin.get_processor_dict(source.name, **where)[0]
    kind = getattr(transformers, settings.get("processor_class") or "", None)
    kind = kind or transformers.PROCESSOR_MAPPING[type(pretrained.config)]
    arguments = {name: each for name, each in settings.items() if name in inspect.signature(kind).parameters}
    arguments |= dict.fromkeys(kind.get_attributes()) | {
        "image_processor": type(known).from_pretrained(source.name, **where, **options),
        "tokenizer": pickle.loads(pickle.dumps(pretrained.tokenizer)),  # some add tokens to theirs
    }
    own = kind.__new__(kind)
    own.check_argument_for_proper_class = lambda *_: None
    own.__init__(**arguments)
    del own.check_argument_for_proper_class
    return own


def _setup(processor: Processor, pillow: Any) -> ImageSetup:
    """A picture whose values are its channels' numbers shows where each channel lies among the pixels."""
    own, rng = processor.own.image_processor, np.random.default_rng(0)
    channels = processor(pillow.new("RGB", (64, 64), (1, 2, 3))).inputs[PIXELS]
    for axis in range(channels.ndim):
        most = channels.max(axis, keepdims=True)
        channels = most if ((channels == most) | (channels == 0)).all() else channels
    mean, deviation = (np.resize(each, 3) for each in ((own.image_mean, own.image_std) if own.do_normalize else (0, 1)))
    factor = own.rescale_factor if own.do_rescale else 1
    scale, shift = (each.astype(np.float32)[channels - 1] for each in (factor / deviation, -mean / deviation))
    samples = []
    for number, (size, options) in enumerate(_SAMPLES, 1):
        options = {key: each for key, each in options.items() if key in own.valid_kwargs.__annotations__}
        picture = pillow.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8))
        samples.append(replace(processor(picture, **options), key=2 * number))
        expected = processor._process(picture, options)[2][PIXELS]
        if not np.allclose(samples[-1].inputs[PIXELS] * scale + shift, expected, rtol=0, atol=1e-4):
            raise BadRow("its processor does more to resized pixels than scale and shift each channel")
        if not samples[-1].tokens:
            raise BadRow(f"its processor does not write the config's image_token_id, {processor.token}")
    return ImageSetup(processor.token, scale, shift, (samples[0], samples[1]))


def with_options(files: dict[str, bytes], processor: Processor) -> dict[str, bytes]:
    """The processor's files for an export, which should prepare images as training did."""
    if not processor.options:
        return files
    settings, nested = json.loads(processor.settings), json.loads(files.get("processor_config.json", b"{}"))
    changed = {"preprocessor_config.json": settings} if "preprocessor_config.json" in files else {}
    changed |= {"processor_config.json": nested | {"image_processor": settings}} if "image_processor" in nested else {}
    return files | {name: json.dumps(each, indent=2).encode() for name, each in changed.items()}
