"""The keys of axolotl that set nothing here: why not, or what changes without them."""

from packing.porting.keys import OtherKeys
from packing.porting.run_settings import AUTOMATIC, SHARED_KEYS

OTHER_KEYS = SHARED_KEYS | OtherKeys(
    not_needed={
        "attn_implementation flash_attention sdp_attention xformers_attention flex_attention eager_attention "
        "flex_attn_compile_kwargs flash_optimum sdpa_varlen gemma4_hybrid_attn_impl": (
            "model.attention: auto takes the fastest back end."
        ),
        "liger_* cut_cross_entropy chunked_cross_entropy* flash_attn_* lora_*_kernel fused_attn_kernel use_kernels "
        "use_scattermoe use_sonicmoe experts_implementation llama4_linearized_experts tiled_mlp* dpo_use_liger_kernel "
        "activation_offloading selective_checkpointing gc_steps gc_collect_steps deepcompile fsdp_version "
        "fsdp_final_state_dict_type expert_parallel_size heads_k_stride ring_attn_func qlora_sharded_model_loading "
        "experimental_skip_move_to_device lora_on_cpu torchdistx_path precompute_ref_log_probs eval_batch_size "
        "bnb_config_kwargs.bnb_4bit_quant_storage": AUTOMATIC,
        "pad_to_sequence_len pad_to_multiple_of eval_sample_packing batch_flattening dpo_padding_free": (
            "Nothing is padded."
        ),
        "sample_packing_group_size sample_packing_bin_size sample_packing_eff_est sample_packing_mp_start_method "
        "*_multipack_buffer_size total_num_tokens": "It tunes axolotl's own packer.",
        "dataset_prepared_path skip_prepare_dataset dataset_num_proc dataset_processes dataset_keep_in_memory": (
            "Rows are tokenized while the run trains. data.cache_dir would keep the tokens."
        ),
        "tokenizer_type processor_type is_*_derived_model lora_fan_in_fan_out": "It follows from the model's files.",
        "hf_use_auth_token": "The token of `hf auth login`, or HF_TOKEN, is always used.",
        "auto_resume_from_checkpoints": "The same command again always resumes.",
        "strict": "A key that packing does not know is always an error.",
        "include_tkps": "Tokens and speed are always logged.",
        "gradio_*": "It is for axolotl's chat page. Try the model with `packing chat`.",
    },
    not_carried={
        "load_in_8bit": "The base is held in 16 bits, which takes more VRAM. model.quantize: nf4 takes less.",
        "load_in_4bit": "Without an adapter, all weights train in full precision.",
        "gptq gptq_* model_quantization_config* bnb_config_kwargs.*_quant bnb_config_kwargs.*type "
        "quantize_moe_experts": ("The only quantization is model.quantize: nf4, which includes a mixture's experts."),
        "qat quantization": "There is no quantization-aware training, and the saved model is not quantized.",
        "unfrozen_parameters": "No weight is frozen by it. model.freeze takes patterns of those that do not train.",
        "lisa_*": "There is no LISA: all layers train at every step.",
        "relora* jagged_restart_*": "There is no ReLoRA: one adapter trains, on a schedule with no restarts.",
        "lora_target_parameters": "A mixture's experts get the adapter only if model.lora.targets is left out.",
        "lora_rank_pattern lora_alpha_pattern peft_layers_* peft_layer_replication": "All layers get one adapter.",
        "peft peft_init_lora_weights": "The adapter has LoRA's usual initialization.",
        "lora_model_dir": "Without `adapter`, no adapter is loaded.",
        "merge_lora": "model/ is always merged, and the adapter lies beside it.",
        "embedding_lr embedding_lr_scale lr_groups": "All weights train at train.lr.",
        "lr_quadratic_warmup cosine_constant_lr_ratio cosine_min_lr_ratio lr_div_factor": (
            "The schedule is as the `train` section says, without this."
        ),
        "special_tokens.pad_token": "Nothing is padded, so the loss is the same. The saved tokenizer keeps its own.",
        "special_tokens.* added_tokens_overrides": "The tokenizer keeps its own tokens, which may be the same.",
        "tokenizer_use_fast tokenizer_legacy tokenizer_use_mistral_common": (
            "transformers' default tokenizer for the model is used, and may give other tokens."
        ),
        "resize_token_embeddings_to_32x shrink_embeddings": "The embeddings grow only to fit added tokens.",
        "base_model_config": "The model's own config is used. model.overrides changes it.",
        "type_of_model model_type": "The model is loaded as a causal language model.",
        "image_size image_resize_algorithm": "Images are sized by the model's processor. See data.processor_kwargs.",
        "freeze_mm_modules": "The vision tower and the projector are frozen. See model.vision_tower.",
        "dataset_exact_deduplication": "Repeated rows are all trained on.",
        "min_sample_len": "Short rows are trained on. A source's `transform` can filter them.",
        "eval_sequence_len max_prompt_len": "data.seq_len is the only limit of length.",
        "curriculum_sampling sample_packing_sequentially": "Rows are shuffled, unless you set data.shuffle: false.",
        "pretrain_multipack_attn": "A document never attends to another.",
        "default_system_message": "axolotl puts it only into its chatml template. Here, set data.system_prompt.",
        "tensor_parallel_size": "There is no tensor parallelism. FSDP shards the model.",
        "layer_offloading": "Weights stay on the GPUs, so the run needs more VRAM.",
        "loss_watchdog_*": "A high loss does not stop the run. train.skip_spikes skips spikes.",
        "dpo_loss_type dpo_loss_weights dpo_use_weighting dpo_ld_alpha dpo_norm_loss dpo_label_smoothing": (
            "The loss is that of train.objective, without this option."
        ),
        "use_eaft eaft_* use_dft liger_use_token_scaling": "The loss is plain cross-entropy.",
        "kd_*": "Nothing is distilled. See train.objective: distill, which reads axolotl's log-probabilities too.",
        "trl.reward_*": "Your own loop computes the rewards: see docs/guides/rl.md.",
        "trl.num_generations trl.max_completion_length trl.temperature trl.top_p trl.top_k": (
            "Sampling is set by the arguments of Engine.generate, in your own loop."
        ),
        "vllm trl.use_vllm trl.vllm_*": "vLLM is not used. packing.Engine samples from the model that it trains.",
        "trl.loss_type": "The loss is a mean over the step's targets, which TRL calls dapo.",
        "trl.*": "The objective runs without this option of TRL's.",
        "do_causal_lm_eval do_bench_eval eval_causal_lm_metrics eval_table_size eval_max_new_tokens generate_samples": (
            "Evaluation measures the loss. train.eval_samples also generates answers."
        ),
        "wandb_* mlflow_* hf_mlflow_log_artifacts": "The tracker is set up by its own environment variables.",
        "plugins": "Plugins are not run. Fused kernels need none here, and whatever else these did is not done.",
        "save_first_step": "No checkpoint is saved after step 1.",
        "push_dataset_to_hub": "No dataset is uploaded. `packing pack` writes the packs.",
        "reward_model process_reward_model rl reinit_weights fix_untrained_tokens": "The run trains without it.",
    },
    harmless={
        "tokenizer_use_fast": True,
        "tokenizer_legacy": None,
        "trl.loss_type": "dapo",
        "trl.num_iterations": 1,
        "peft_init_lora_weights": True,
        "pretrain_multipack_attn": True,
        "tensor_parallel_size": 1,
    },
)

DATASET_KEYS = OtherKeys(
    not_needed={"ds_type": "The kind of file follows from its ending."},
    not_carried={
        "trust_remote_code": "A dataset's script is not run. Only its files are read.",
        "drop_system_message": "System messages stay in the chats. A `transform` can drop them.",
        "train_on_eos train_on_eot": "The token that ends an answer is a target, and no other turn's is.",
        "message_field_training_detail": "A message is trained on whole or not at all.",
        "split_thinking": "<think> tags are read as reasoning wherever they are. See data.reasoning.",
        "field_thinking template_thinking_key": "Reasoning is read from reasoning_content, reasoning or thinking.",
        "conversation": "The chat template is data.chat_template, or the model's own.",
        "input_transform": "The rows are read as they are. Give the source a `transform`.",
    },
    harmless={
        "train_on_eos": "turn",
        "train_on_eot": "turn",
        "field_thinking": "reasoning_content",
        "template_thinking_key": "reasoning_content",
    },
)
