"""The keys of axolotl, TRL and LLaMA-Factory, and what stands for each here. docs/migrating.md shows this table."""

FOREIGN_KEYS = {
    "base_model model_name_or_path": "`model.name`",
    "tokenizer_config tokenizer_name": "`model.tokenizer`",
    "model_revision revision_of_model": "`model.revision`",
    "bf16 fp16 torch_dtype": "`model.dtype`",
    "flash_attention flash_attn attn_implementation": "`model.attention`, by default the fastest",
    "special_tokens tokens add_special_tokens": "`model.add_tokens`",
    "adapter use_peft finetuning_type peft_config": "`model.lora`: any key of it turns LoRA on",
    "lora_r lora_rank r": "`model.lora.rank`",
    "lora_alpha": "`model.lora.alpha`",
    "lora_dropout": "`model.lora.dropout`",
    "lora_target_modules lora_target target_modules lora_target_linear": "`model.lora.targets`",
    "lora_modules_to_save additional_target": "`model.lora.modules_to_save`",
    "use_rslora peft_use_rslora": "`model.lora.rslora`",
    "use_dora peft_use_dora": "`model.lora.dora`",
    "lora_model_dir adapter_name_or_path": "`model.lora.init_from`",
    "load_in_4bit load_in_8bit quantization_bit quantization_config": "`model.quantize`: `nf4`",
    "unfrozen_parameters freeze_trainable_layers": "`model.freeze`, which names what does not train",
    "freeze_vision_tower": "`model.vision_tower`, frozen by default",
    "freeze_multi_modal_projector": "`model.projector`, frozen by default",
    "datasets dataset dataset_name dataset_dir train_dataset data_files": "`data.sources`",
    "type formatting": "`data.sources.format`, which is detected",
    "dataset_text_field field field_messages": "`data.sources.columns`",
    "formatting_func": "`data.sources.transform`",
    "media_dir": "`data.sources.image_root`",
    "image_max_pixels image_min_pixels image_size": "`data.processor_kwargs`",
    "dataset_config": "`data.sources.subset`",
    "dataset_train_split": "`data.sources.split`",
    "max_samples": "`data.sources.split` with a slice, such as `train[:1000]`",
    "interleave_probs mix_strategy": "`data.sources.weight`, a share of tokens",
    "test_datasets eval_dataset": "`data.eval`",
    "val_set_size val_size": "`data.holdout`",
    "sequence_len cutoff_len max_length max_seq_length": "`data.seq_len`",
    "sample_packing neat_packing padding_free packing_strategy": "`data.packing`, which is on by default",
    "template chat_template_path chat_template_jinja": "`data.chat_template`",
    "train_on_inputs train_on_prompt assistant_only_loss completion_only_loss mask_history": "`data.targets`",
    "dataset_prepared_path tokenized_path": "`data.cache_dir`",
    "dataset_num_proc dataset_processes preprocessing_num_workers dataloader_num_workers": "`data.actors`",
    "gradient_accumulation_steps": "`train.packs_per_step`, the whole batch, from which accumulation follows",
    "micro_batch_size per_device_train_batch_size batch_size": (
        "`train.packs_per_step` for the whole batch, and `train.forward_tokens` for a micro-batch"
    ),
    "num_epochs num_train_epochs": "`train.epochs`",
    "learning_rate": "`train.lr`",
    "lr_scheduler lr_scheduler_type": "`train.schedule`",
    "warmup_steps warmup_ratio": "`train.warmup`",
    "optim": "`train.optimizer`",
    "adam_beta1 adam_beta2": "`train.betas`",
    "adam_epsilon": "`train.eps`",
    "rl stage loss_type pref_loss": "`train.objective`",
    "rl_beta dpo_beta pref_beta": "`train.beta`",
    "eval_strategy evals_per_epoch": "`train.eval_every`. Here `train.eval_steps` caps an evaluation's size",
    "early_stopping_patience early_stopping_steps": "`train.early_stopping`",
    "gradient_checkpointing": "`train.activation_checkpointing`",
    "deepspeed fsdp fsdp_config": "`train.sharding`",
    "context_parallel_size sequence_parallel_degree": "`train.sequence_parallel`",
    "torch_compile": "`train.compile`",
    "output_dir": "`run.dir`",
    "resume_from_checkpoint auto_resume_from_checkpoints": "`run.dir`: the same command resumes",
    "save_steps save_strategy saves_per_epoch": "`run.checkpoint_every`",
    "save_total_limit": "`run.keep_checkpoints`",
    "load_best_model_at_end": "`run.keep_best`",
    "report_to wandb_project logging_steps": "`run.trackers`, which get every step",
    "hub_model_id push_to_hub export_hub_model_id": "`packing export --push`",
}


def counterpart_of(name: str) -> str | None:
    """Say what stands here for `name`, if it is a key of another trainer."""
    for theirs, ours in FOREIGN_KEYS.items():
        if name in theirs.split():
            return ours.replace("`", "")
    return None


def foreign_hint(name: str) -> str | None:
    """Return a sentence that names our key, if `name` is a key of another trainer."""
    ours = counterpart_of(name)
    return f"It is another trainer's. Here, use {ours}. docs/migrating.md has the others." if ours else None
