"""The private and undocumented parts of transformers that loading a model's files and its processor needs."""

from typing import Any

from packing.compat.lookup import PrivateName, replaced_attribute

CACHED_FILE = PrivateName("transformers.utils:cached_file")
AUTO_IMAGE_PROCESSOR = PrivateName("transformers.models.auto.image_processing_auto:AutoImageProcessor")
CHECK_PROCESSOR_PART = PrivateName("transformers.processing_utils:ProcessorMixin.check_argument_for_proper_class")
IMAGE_PROCESSOR_OPTIONS = PrivateName("transformers.image_processing_utils:BaseImageProcessor.valid_kwargs")


def model_file(model: str, name: str, revision: str | None) -> str:
    """Return the local path of one file of a model, and download it first if the model is on the hub."""
    return CACHED_FILE.get()(model, name, revision=revision)


def optional_model_file(model: str, name: str, revision: str | None) -> str | None:
    """Like `model_file`, but return None if the model has no such file, or if it is not cached and the hub is down."""
    return CACHED_FILE.get()(
        model,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def auto_image_processor() -> Any:
    """Return the class `AutoImageProcessor` from its own module, past transformers' check of optional libraries."""
    return AUTO_IMAGE_PROCESSOR.get()


def image_processor_options(image_processor: Any) -> set[str]:
    """Return the names of the options that an image processor takes."""
    IMAGE_PROCESSOR_OPTIONS.get()
    return set(image_processor.valid_kwargs.__annotations__)


def make_partial_processor(processor_class: Any, arguments: dict[str, Any]) -> Any:
    """Make a processor without the check of its parts' classes, so that some of its parts may be None."""
    CHECK_PROCESSOR_PART.get()
    processor = processor_class.__new__(processor_class)
    with replaced_attribute(processor, "check_argument_for_proper_class", lambda *_: None):
        processor.__init__(**arguments)
    return processor
