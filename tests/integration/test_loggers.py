"""The trackers' own libraries read back what the loggers wrote."""

import mlflow

from qfleet.loggers import MLflowLogger, WandbLogger
from tests.support.runs import read_metric_lines, run_training

SETTINGS = {"preset": "ppo", "eval__every": 2048, "eval__episodes": 1}


def test_mlflow_logger_continues_one_run_over_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    for steps in (4096, 8192):
        logger = MLflowLogger("pole", uri)
        run = run_training(tmp_path / "run", callbacks=[logger], steps=steps, **SETTINGS)
    client = mlflow.MlflowClient(uri)
    (stored,) = client.search_runs([client.get_experiment_by_name("pole").experiment_id])
    assert (stored.info.run_name, stored.info.status) == ("run", "FINISHED")
    assert stored.data.params["env.id"] == "CartPole-v1"
    assert stored.data.metrics["summary.eval_return"] == run.eval_return
    history = {(m.step, m.value) for m in client.get_metric_history(logger.run_id, "eval_return")}
    evaluations = [line for line in read_metric_lines(run) if "eval_return" in line]
    assert history == {(line["env_steps"], line["eval_return"]) for line in evaluations}


def test_wandb_logger_in_offline_mode_stores_config_metrics_and_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    logger = WandbLogger("pole", mode="offline", dir=tmp_path)
    run_training(tmp_path / "run", callbacks=[logger], steps=4096, **SETTINGS)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    content = path.read_bytes()
    for expected in (b"CartPole-v1", b"train_return", b"eval_return", b'"finished"'):
        assert expected in content
