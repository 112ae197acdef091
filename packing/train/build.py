"""Building the model that will train, and saving it."""

from collections.abc import Callable
from typing import Any

from packing.model.embeddings import grow_vocabulary, set_to_mean, untrained_tokens
from packing.model.load import load_model
from packing.train.job import Job


def build_model(job: Job, say: Callable[[str], Any]) -> Any:
    config, pretrained, spec = job.config.model, job.pretrained, job.spec
    model = load_model(pretrained.name, pretrained.config, config.from_scratch, job.config.data.seed)
    old_tokens = [token for token in spec.template_tokens if token not in pretrained.new_tokens]
    if untrained := untrained_tokens(model, old_tokens):
        names = ", ".join(pretrained.tokenizer.convert_ids_to_tokens(untrained))
        if config.init_untrained_tokens:
            set_to_mean(model, untrained)
            say(f"The untrained tokens {names} start from the mean embedding.")
        else:
            say(
                f"Warning: the chat template uses {names}, which this model seems never to have been trained on. "
                "That is a known cause of NaN. Set model.init_untrained_tokens=true."
            )
    grow_vocabulary(model, pretrained.vocab_size, pretrained.new_tokens)
    if spec.stop_tokens:
        own = model.generation_config.eos_token_id
        before = own if isinstance(own, list) else [] if own is None else [own]
        model.generation_config.eos_token_id = list(dict.fromkeys([*before, *spec.stop_tokens]))
    return model
