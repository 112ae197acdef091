"""A transformers model that takes a packed batch, and hands its last hidden states to a head."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from packing.core.architectures import names_classifier
from packing.model.batch import Batch
from packing.model.dropout import noisy_modules
from packing.model.heads.base import FinalStates, Head, HeadOutput, LogitMap
from packing.model.heads.cross_entropy import LogProbs
from packing.model.weights.reward_model import output_layer_of, score_layer_of

_LOG_PROBS = LogProbs()


def router_coefficient(config: Any) -> float:
    """Return the coefficient of a mixture of experts' auxiliary loss, or 0 if the model has none."""
    if names_classifier(config):  # transformers' reward models have none
        return 0
    config = config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        return 0
    return getattr(config, "router_aux_loss_coef", 0)


class PackedModel(nn.Module):
    """The unit that DDP or FSDP wraps. The head runs inside it, because the head uses the output layer's weight."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # What the model does to its output layer's result. None: not known, so the model makes all logits itself.
        self.logit_map: LogitMap | None = None
        self.router_coefficient = router_coefficient(model.config)
        self._kept_out_of_training: list[nn.Module] = []

    @property
    def is_reward_model(self) -> bool:
        """Whether the model has one score for each segment, for the head `Score`, and no logits."""
        return names_classifier(self.model.config)

    def switch_off_dropout(self) -> None:
        """From now on, train without dropout or other noise. The model's config, and so its export, keeps the rates."""
        self._kept_out_of_training = noisy_modules(self.model)
        self.train(self.training)

    def switch_on_dropout(self) -> None:
        """Undo `switch_off_dropout`."""
        self._kept_out_of_training = []
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._kept_out_of_training:
            module.training = False  # its children keep their mode, since some have kernels that only training uses
        return self

    def forward(self, batch: Batch | None = None, head: Head = _LOG_PROBS, predict: bool = False, **inputs: Any) -> Any:
        """Return the head's `HeadOutput` for a batch. Without a batch, return the model's own output for `inputs`.

        With `predict`, the output also has the likeliest token in each target's place.
        """
        if batch is None:
            return self.model(**inputs)
        inputs = batch.inputs()
        if self.router_coefficient:
            inputs["output_router_logits"] = self.training
        output, states = self._run_to_output_layer(inputs)
        result = head(states, batch, predict)
        return HeadOutput(
            total=result.total,
            token_losses=batch.for_each_copy(result.token_losses),
            values=None if result.values is None else batch.for_each_copy(result.values),
            z_loss=result.z_loss,
            predictions=None if result.predictions is None else batch.for_each_copy(result.predictions),
            router_loss=getattr(output, "aux_loss", None),
            metrics=result.metrics,
        )

    def call_as_a_pass(self, function: Callable[[], None]) -> None:
        """Call a function that runs `self.model` itself. FSDP gathers this unit's weights for it, as for `forward`."""
        function()

    def _run_to_output_layer(self, inputs: dict[str, Any]) -> tuple[Any, FinalStates]:
        """Return the model's own output, and the states from which a head makes logits."""
        if self.logit_map is None:
            output = self.model(**inputs)
            return output, FinalStates(output.logits[0], None, LogitMap(), output.logits.shape[-1])

        output_layer = output_layer_of(self.model)
        caught: list[Tensor] = []

        def catch_hidden_states(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0])
            return (args[0][:, :1].detach(),)  # the model goes on to make one token's logits, which nothing uses

        with output_layer.register_forward_pre_hook(catch_hidden_states):
            output = self.model(**inputs)
        vocab_size = output.logits.shape[-1]
        return output, FinalStates(caught[0][0], output_layer, self.logit_map, vocab_size, score_layer_of(self.model))
