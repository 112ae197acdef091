"""A model's weights.

load             loading a model, or making one from its config
vocabulary       embedding rows for new and untrained tokens
ties             the tie between the embedding and the head
random_weights   random initialization, a layer at a time
reward_model     a reward model's score layer
towers           a multimodal model's encoders and projectors
adapter_settings a LoRA adapter's settings
adapter          adding an adapter, through peft
adapter_targets  which modules get the adapter
saved_adapter    going on from an adapter that was exported
quantized        QLoRA's 4-bit layers
experts          a mixture's stacked experts: grouped matmuls, and 4 bits
counting         the number of parameters
matmuls          float8
subclassing      replacing a module's `forward` without recompiles
"""
