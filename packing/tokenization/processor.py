"""A vision-language model's own processor, which gives the tokens that stand for an image, and its pixels.

The processor only resizes and tiles here. Pixels stay bytes, a quarter of the size of float32, until a worker
normalises them with the scale and the shift in `ImageSetup`.
"""

import functools
import inspect
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from packing.compat.tokenization import auto_image_processor, image_processor_options, make_partial_processor
from packing.core.errors import PackingError, brief, suggestion
from packing.core.image_spans import PIXELS, Image, ImageSetup
from packing.sources.base import digest_of
from packing.sources.records import BadRow
from packing.tokenization.model_source import load_with
from packing.tokenization.pretrained import Pretrained

if TYPE_CHECKING:  # Pillow is needed only for data with images
    from PIL.Image import Image as Picture

_OPTIONS_KEY = "data.processor_kwargs"
_KEEP_BYTES = {"do_rescale": False, "do_normalize": False}
_FIXED_OPTIONS = {*_KEEP_BYTES, "return_tensors", "return_row_col_info", "device"}  # the user may not set these
_TEXT_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}
# Two pairs of names, in different models' configs, for the tokens that open and close an image.
_FRAME_ATTRIBUTES = ("vision_start_token_id", "vision_end_token_id", "boi_token_id", "eoi_token_id")
_MEASURED_SIZES = 1 << 12  # how many sizes of image a process remembers
_SMALLEST_MASK = 1 << 8  # a smaller array of zeros and ones may be a shape or a count


@dataclass(frozen=True)
class _Output:
    """What the transformers processor makes of one image."""

    text: str  # written in place of the mark
    tokens: int  # placeholders in that text
    arrays: dict[str, np.ndarray]  # the vision tower's inputs


@dataclass(frozen=True)
class Processor:
    """Wraps a transformers processor. It resizes with Pillow, so pixels do not depend on a node having torchvision."""

    pickled: bytes  # so that a process which only passes it on imports neither transformers nor torch
    options: dict[str, Any]  # data.processor_kwargs
    token: int  # the id of the placeholder, whose embedding an image's features replace
    mark: str  # what a chat template writes for an image
    frame: tuple[int, ...]  # the ids that open and close an image
    framed_mark: str  # the mark between those, for a template that knows no images
    settings: str  # the image processor's, as JSON
    setup: ImageSetup = None  # type: ignore[assignment]  # `load_processor` needs a `Processor` to work this out

    @functools.cached_property
    def wrapped(self) -> Any:
        """The transformers processor."""
        return pickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached properties out of a pickle."""
        return {name: value for name, value in vars(self).items() if name not in ("wrapped", "measure")}

    @property
    def digest(self) -> str:
        """A hash of what it makes of some images. One of its settings would change with the library's version."""
        samples = [[sample.text, sample.values] for sample in self.setup.samples]
        large_image = self.measure((1999, 1501))
        return digest_of(json.dumps([samples, large_image.text, self.options], sort_keys=True).encode())

    @functools.cached_property
    def measure(self) -> Callable[[tuple[int, int]], Image]:
        """A cached function from a (width, height) to what such an image becomes, without its key and its pixels."""
        return functools.lru_cache(_MEASURED_SIZES)(self._measure_blank_image)

    def _measure_blank_image(self, size: tuple[int, int]) -> Image:
        import PIL.Image

        image = self(PIL.Image.new("RGB", size), resample=PIL.Image.Resampling.NEAREST)  # the fastest resampling
        return replace(image, inputs={})

    def __call__(self, picture: "Picture", **options: Any) -> Image:
        """Resize and tile a picture. The result has uint8 pixels, and no key yet."""
        output = self._process(picture, _KEEP_BYTES | options)
        inputs = {name: _in_smallest_dtype(name, array) for name, array in output.arrays.items()}
        return Image(key=0, text=output.text, tokens=output.tokens, values=inputs[PIXELS].size, inputs=inputs)

    def normalised_pixels(self, picture: "Picture", **options: Any) -> np.ndarray:
        """Return the float pixels that the transformers processor gives when it is left to normalise them."""
        return self._process(picture, options).arrays[PIXELS]

    def _process(self, picture: "Picture", options: dict[str, Any]) -> _Output:
        try:
            batch = self.wrapped(
                images=[[picture]],
                text=[self.mark],
                images_kwargs=self.options | options,
                return_text_replacement_offsets=True,
            )
        except ValueError as error:
            raise BadRow("the model's processor refuses an image", brief(error)) from None
        return _Output(
            text=batch["text_replacement_offsets"][0][0]["replacement"],
            tokens=batch["input_ids"][0].count(self.token),
            arrays={name: np.asarray(value) for name, value in batch.items() if name not in _TEXT_OUTPUTS},
        )


def _in_smallest_dtype(name: str, array: np.ndarray) -> np.ndarray:
    """Copy pixels as uint8, and a pixel mask as bool: the processor gives it 8 bytes a pixel."""
    if name == PIXELS:
        return array.astype(np.uint8)
    is_mask = array.size > _SMALLEST_MASK and array.min() >= 0 and array.max() <= 1
    return array.astype(bool if is_mask else array.dtype)


def takes_images(config: Any) -> bool:
    """Say whether a transformers config is that of a vision-language model."""
    return getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")


def load_processor(pretrained: Pretrained, options: dict[str, Any]) -> Processor:
    """Load the model's processor with the options in data.processor_kwargs, and check that it can be used."""
    try:
        import PIL.Image  # noqa: F401
    except ImportError as error:
        raise PackingError(
            "The data has images, which need Pillow: install this package with its `images` extra."
        ) from error
    try:
        processor = _wrap_processor(_load_transformers_processor(pretrained, options), pretrained, options)
        return replace(processor, setup=_make_setup(processor))
    except PackingError:
        raise
    except Exception as error:  # a processor may raise anything
        reason = str(error.problem) if isinstance(error, BadRow) else f"{type(error).__name__}: {brief(error)}"
        if options:
            reason = f"with this {_OPTIONS_KEY}, {reason}"
        raise PackingError(f"Images are unsupported for {pretrained.source.name}: {reason}") from None


def _load_transformers_processor(pretrained: Pretrained, options: dict[str, Any]) -> Any:
    """Load the processor without its parts for video and sound, which need further libraries."""
    import transformers

    source = pretrained.source
    stock = load_with(auto_image_processor(), "model.name", source.name, backend="pil", **source.options)
    _check_options(stock, options)

    saved, _ = transformers.ProcessorMixin.get_processor_dict(source.name, revision=source.revision)
    processor_class = getattr(transformers, saved.get("processor_class") or "", None)
    if processor_class is None:
        processor_class = transformers.PROCESSOR_MAPPING[type(pretrained.config)]
    parameters = inspect.signature(processor_class).parameters
    arguments = {name: value for name, value in saved.items() if name in parameters}
    for part in processor_class.get_attributes():
        arguments[part] = None
    arguments["image_processor"] = type(stock).from_pretrained(source.name, revision=source.revision, **options)
    arguments["tokenizer"] = pickle.loads(pickle.dumps(pretrained.tokenizer))  # a copy: some processors add tokens
    return make_partial_processor(processor_class, arguments)


def _check_options(image_processor: Any, options: dict[str, Any]) -> None:
    valid = image_processor_options(image_processor) - _FIXED_OPTIONS
    for name in options:
        if name not in valid:
            hint = suggestion(name, valid) or f" It has {', '.join(sorted(valid))}."
            raise PackingError(f"{_OPTIONS_KEY}: {type(image_processor).__name__} has no option '{name}'.{hint}")


def _wrap_processor(wrapped: Any, pretrained: Pretrained, options: dict[str, Any]) -> Processor:
    frame = [getattr(pretrained.config, name, None) for name in _FRAME_ATTRIBUTES]
    # Only the first pair goes around the mark. A processor of a model with the second pair writes that pair itself.
    opening, closing = ("" if token is None else pretrained.tokenizer.decode([token]) for token in frame[:2])
    return Processor(
        pickled=pickle.dumps(wrapped),
        options=options,
        token=pretrained.config.image_token_id,
        mark=str(wrapped.image_token),
        frame=tuple(token for token in frame if token is not None),
        framed_mark=f"{opening}{wrapped.image_token}{closing}",
        settings=wrapped.image_processor.to_json_string(),
    )


def _make_setup(processor: Processor) -> ImageSetup:
    """Work out how to normalise the pixels, and check that on two random pictures, which become the samples."""
    import PIL.Image

    scale, shift = _find_normalisation(processor)
    unsplit = {}
    if "do_image_splitting" in image_processor_options(processor.wrapped.image_processor):
        unsplit["do_image_splitting"] = False
    rng = np.random.default_rng(0)

    def make_sample(key: int, width: int, height: int, options: dict[str, Any]) -> Image:
        picture = PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        sample = replace(processor(picture, **options), key=key)
        expected = processor.normalised_pixels(picture, **options)
        if not np.allclose(sample.inputs[PIXELS] * scale + shift, expected, rtol=0, atol=1e-4):
            raise BadRow("its processor does more to resized pixels than scale and shift each channel")
        if not sample.tokens:
            raise BadRow(f"its processor does not write the config's image_token_id, {processor.token}")
        return sample

    # These sizes make few tiles. An image's key must be even.
    smaller = make_sample(key=2, width=84, height=56, options=unsplit)
    larger = make_sample(key=4, width=224, height=56, options={})
    return ImageSetup(processor.token, scale, shift, (smaller, larger))


def _find_normalisation(processor: Processor) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 `scale` and `shift` for which `pixels * scale + shift` is normalised. Both broadcast."""
    import PIL.Image

    # Each model lays out its pixels in its own way. A picture whose every pixel is (1, 2, 3) shows which channel lies
    # where, with 0 for padding. Each axis along which the channel does not change is then reduced to length 1.
    channels = processor(PIL.Image.new("RGB", (64, 64), (1, 2, 3))).inputs[PIXELS]
    for axis in range(channels.ndim):
        reduced = channels.max(axis, keepdims=True)
        if ((channels == reduced) | (channels == 0)).all():
            channels = reduced

    image_processor = processor.wrapped.image_processor
    mean = np.resize(image_processor.image_mean if image_processor.do_normalize else 0, 3)
    deviation = np.resize(image_processor.image_std if image_processor.do_normalize else 1, 3)
    factor = image_processor.rescale_factor if image_processor.do_rescale else 1
    scale = (factor / deviation).astype(np.float32)
    shift = (-mean / deviation).astype(np.float32)
    return scale[channels - 1], shift[channels - 1]


def write_options_into(files: dict[str, bytes], processor: Processor) -> dict[str, bytes]:
    """Return the processor's files with data.processor_kwargs in them, so an export treats images as training did."""
    if not processor.options:
        return files
    settings = json.loads(processor.settings)
    files = dict(files)
    # A model has its image processor's settings in a file of their own, inside the processor's file, or in both.
    if "preprocessor_config.json" in files:
        files["preprocessor_config.json"] = json.dumps(settings, indent=2).encode()
    processor_config = json.loads(files.get("processor_config.json", b"{}"))
    if "image_processor" in processor_config:
        processor_config["image_processor"] = settings
        files["processor_config.json"] = json.dumps(processor_config, indent=2).encode()
    return files
