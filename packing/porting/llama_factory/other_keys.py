"""The keys of LLaMA-Factory that set nothing here: why not, or what changes without them."""

from packing.porting.keys import OtherKeys
from packing.porting.run_settings import AUTOMATIC, SHARED_KEYS

OTHER_KEYS = SHARED_KEYS | OtherKeys(
    not_needed={
        "flash_attn": "model.attention: auto takes the fastest back end.",
        "enable_liger_kernel use_liger_kernel use_unsloth use_unsloth_gc use_v1_kernels disable_gradient_checkpointing "
        "use_reentrant_gc per_device_eval_batch_size eval_accumulation_steps quantization_device_map "
        "fp8_backend": AUTOMATIC,
        "overwrite_cache preprocessing_num_workers preprocessing_batch_size data_shared_file_system": (
            "Rows are tokenized while the run trains. data.cache_dir would keep the tokens."
        ),
        "resize_vocab": "The embeddings grow to fit added tokens.",
        "plot_loss": "`packing report RUN --html FILE` plots the run.",
        "do_eval eval_on_each_dataset": "A run evaluates on each source of data.eval, or on data.holdout.",
        "include_effective_tokens_per_second print_param_status": "Speed and trainable weights are always shown.",
        "cache_dir": "Downloads go where HF_HOME says.",
        "hf_hub_token hub_token": "The token of `hf auth login`, or HF_TOKEN, is used.",
        "infer_backend infer_dtype vllm_* sglang_*": "It is for inference.",
    },
    not_carried={
        "do_train": "`packing train` trains. `packing score` only evaluates.",
        "do_predict predict_with_generate max_new_tokens temperature top_p top_k do_sample eval_num_beams": (
            "No predictions are written or scored. train.eval_samples shows some answers."
        ),
        "overwrite_output_dir": "The same command again resumes. For a new run, change run.dir.",
        "seed": "data.seed, which comes from data_seed, also seeds dropout and new weights.",
        "buffer_size": "Rows are shuffled across whole files, and not within a buffer.",
        "tokenized_path": "These tokens are not read. The datasets are tokenized again.",
        "quantization_bit quantization_method quantization_type": (
            "The only quantization is model.quantize: nf4, with LoRA. Without it the weights take more VRAM."
        ),
        "double_quantization": "NF4's scales are not quantized again, so a weight takes 4.5 bits.",
        "upcast_layernorm upcast_lmhead_output": "model.dtype sets the compute precision.",
        "adapter_name_or_path adapter_folder create_new_adapter": (
            "The run starts from the base WITHOUT these adapters. Set model.name to their merged model."
        ),
        "pissa_*": "The adapter has LoRA's usual initialization.",
        "oft_* module_dropout": "There is no OFT.",
        "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon": (
            "train.optimizer is used, which may need another learning rate and more memory."
        ),
        "use_llama_pro freeze_language_model": "No weight is frozen by it. List those to freeze in model.freeze.",
        "use_dft_loss use_asft_loss asft_alpha use_eaft_loss eaft_alpha label_smoothing_factor": (
            "The loss is plain cross-entropy."
        ),
        "pref_loss dpo_loss pref_ftx dpo_ftx kto_ftx pref_bco_weight dpo_label_smoothing ld_alpha": (
            "The loss is that of train.objective, without this option."
        ),
        "ref_model ref_model_*": "The reference model is the model as the run begins.",
        "moe_aux_loss_coef": "The model's own coefficient is used. Set router_aux_loss_coef in model.overrides.",
        "rope_scaling": "Positions are not scaled. Set rope_parameters in model.overrides.",
        "shift_attn mixture_of_depths": "The model runs as its own config says.",
        "use_fast_tokenizer split_special_tokens": "The default tokenizer is used, and may give other tokens.",
        "ignore_pad_token_for_loss": "Nothing is padded, so padding has no loss.",
        "tool_format": "Tools are written as the chat template writes them.",
        "preserve_thinking": "Each answer is trained with its own reasoning. See data.reasoning.",
        "image_m*_pixels image_do_pan_and_scan crop_to_patches": (
            "Images are sized by the model's processor. See data.processor_kwargs."
        ),
        "video_* audio_* use_audio_in_video": "Rows with video or audio are refused.",
        "use_kt kt_* use_mca use_hyper_parallel": "The model trains on GPUs, with DDP or FSDP.",
        "export_*": "Nothing is exported by it. See `packing export`.",
        "train_from_scratch disable_shuffling compute_accuracy": "The run trains without it.",
    },
    harmless={
        "do_train": True,
        "label_smoothing_factor": 0,
        "dpo_label_smoothing": 0,
        "pref_ftx": 0,
        "pref_bco_weight": 0,
        "quantization_type": "nf4",
        "use_fast_tokenizer": True,
        "ignore_pad_token_for_loss": True,
    },
)

DATASET_KEYS = OtherKeys(
    not_needed={"file_sha1": "A run notices by itself when a file changes."},
    not_carried={
        "columns.videos columns.audios": "Video and audio are not trained on.",
        "columns.*": "This column is not read for this stage.",
        "script_url": "A dataset's script is not run. Save its rows as files, and set the source's `path`.",
    },
)
