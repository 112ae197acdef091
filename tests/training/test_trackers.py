import packing
from packing.storage.location import Location
from packing.training.trackers import TrackedRun, Trackers


def test_trackers_get_each_step_offline(config, tmp_path, monkeypatch, capsys):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
        "WANDB_DATA_DIR": str(tmp_path),
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": f"file://{tmp_path}/mlruns",
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    settings = packing.load_config(config, ["run.trackers=[tensorboard, wandb, mlflow]", "run.name=first try"])
    for steps in ((1, 2, 3), (3, 4)):  # the second has resumed after step 2
        with Trackers(settings.run.trackers, TrackedRun(Location.of(tmp_path), "abc", settings.saved())) as trackers:
            for step in steps:
                trackers.on_step({"step": step, "loss": 10.0 - step, "mfu": None, "source_loss": {"a<b": 1.0}})
    said = capsys.readouterr().err
    assert "failed" not in said
    assert "Warning: " not in said

    # These are imported only now, so that they see the variables.
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 9), (2, 8), (3, 7), (4, 6)]

    (mlflow_run,) = mlflow.search_runs(output_format="list")
    assert mlflow_run.data.metrics == {"loss": 6.0, "source_loss/a_b": 1.0}
    assert mlflow_run.info.run_name == "first try"

    wandb.teardown()
    wandb_files = list(tmp_path.glob("wandb/offline-run-*/run-abc.wandb"))
    assert wandb_files
    assert all(b"source_loss/a_b" in file.read_bytes() for file in wandb_files)
    assert all(b"first try" in file.read_bytes() for file in wandb_files)
