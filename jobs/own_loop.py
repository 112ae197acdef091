"""Packed batches in a training loop of your own: python jobs/own_loop.py CONFIG [key=value ...]

It uses the running Ray cluster (RAY_ADDRESS, or `ray job submit`). Running it again resumes.
"""

import os
import sys
import tempfile
from typing import Any

import ray.train
import ray.train.torch
import torch
from transformers import AutoModelForCausalLM

import packing


def train(settings: dict[str, Any]) -> None:
    """Train on one worker of Ray Train."""
    config = settings["config"]
    rank = ray.train.get_context().get_world_rank()
    world_size = ray.train.get_context().get_world_size()
    device = ray.train.torch.get_device()

    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32, use_kernels=False).to(device)
    model = ray.train.torch.prepare_model(packing.prepare_model(model, config.data.seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), config.train.lr)
    batches = packing.Batches(config, rank=rank, size=world_size, device=device)
    unwrapped_model = getattr(model, "module", model)  # several workers wrap it in DDP
    stateful: dict[str, Any] = {"model": unwrapped_model, "optimizer": optimizer, "batches": batches}

    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(f"{folder}/state.pt", map_location="cpu").items():
                stateful[name].load_state_dict(state)

    for step in batches:
        loss = torch.zeros((), device=device)
        for batch in step.batches:
            batch_loss = model(**batch).loss  # already divided by the whole step's targets
            batch_loss.backward()
            loss += batch_loss.detach() / world_size
        optimizer.step()
        optimizer.zero_grad()
        if step.number % config.run.checkpoint_every == 0:
            torch.distributed.all_reduce(loss)
            with tempfile.TemporaryDirectory() as folder:
                torch.save({name: part.state_dict() for name, part in stateful.items()}, f"{folder}/state.pt")
                saved = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
                ray.train.report({"step": step.number, "loss": loss.item(), "digest": step.digest}, saved)


def main(file: Any, *overrides: str, **trainer_options: Any) -> Any:
    """Run `train` on the cluster, and return Ray Train's result."""
    config = packing.load_config(file, overrides)
    if not isinstance(config.run.checkpoint_every, int):
        raise SystemExit("This loop counts run.checkpoint_every in steps, and not in epochs.")
    ray.init(address="auto", ignore_reinit_error=True)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = max(gpus, 1) if config.train.workers == "auto" else config.train.workers
    storage = config.run.dir if "://" in config.run.dir else os.path.abspath(config.run.dir)
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"config": config},
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=gpus > 0),
        run_config=ray.train.RunConfig(name="own_loop", storage_path=storage),
        **trainer_options,
    )
    return trainer.fit()


if __name__ == "__main__":
    print(main(*sys.argv[1:]).metrics)
