"""The tie between a model's two ends, the embedding and the head."""

from transformers import PreTrainedConfig, PreTrainedModel


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the two ends share their weight. The model must have no adapter yet."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def untie(config: PreTrainedConfig) -> None:
    """Make a config say that the head has a weight of its own. A multimodal one says it in two places."""
    for part in (config, config.get_text_config()):
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False


def end_weight_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the embedding's weight and the head's. A reward model has only the first."""
    module_names = {module: name for name, module in model.named_modules()}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{module_names[end]}.weight" for end in ends if end is not None]
