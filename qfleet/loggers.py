"""Callbacks that log a run to MLflow or to Weights & Biases."""

import importlib
import json
import re
import time
from numbers import Real
from pathlib import PurePath
from typing import Any

from qfleet.callbacks.base import ActiveRun, Callback
from qfleet.storage.run_directory import open_run_directory
from qfleet_core.errors import UsageError

MAX_MLFLOW_PARAMETER_LENGTH = 6000
_INVALID_MLFLOW_NAME_PART = re.compile(r"[^\w. -]")


def _import_tracker(module_name: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError:
        raise UsageError(f"this logger needs qfleet's `{module_name}` extra: install it") from None


def _select_numbers(fields: dict[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + key: float(value) for key, value in fields.items() if isinstance(value, Real)}


def _read_run_id(run: ActiveRun) -> str:
    return open_run_directory(run).get_or_create_run_id()


class MLflowLogger(Callback):
    """Logs the settings, every metric by environment step, and the summary as `summary.*`.

    A resumed run continues the same MLflow run.

    Args:
        experiment: The name of the experiment, which is created if necessary.
        tracking_uri: Default: MLflow's own, such as `MLFLOW_TRACKING_URI`.
        name: The run's name. Default: that of the run directory.

    Attributes:
        run_id: MLflow's id of the run, once it has started.
    """

    def __init__(
        self, experiment: str = "qfleet", tracking_uri: str | None = None, name: str | None = None
    ) -> None:
        self._mlflow = _import_tracker("mlflow")
        self._client = self._mlflow.MlflowClient(tracking_uri)
        self._experiment_name = experiment
        self._name = name

    def on_start(self, run: ActiveRun) -> None:
        """Find or create the MLflow run."""
        client = self._client
        experiment = client.get_experiment_by_name(self._experiment_name)
        experiment_id = (
            experiment.experiment_id
            if experiment
            else client.create_experiment(self._experiment_name)
        )
        qfleet_id = _read_run_id(run)
        if existing := client.search_runs([experiment_id], f"tags.qfleet_id = '{qfleet_id}'"):
            self.run_id = existing[0].info.run_id
            client.update_run(self.run_id, status="RUNNING")
            return  # MLflow's parameters cannot change.
        name = self._name or PurePath(run.path).name
        created = client.create_run(experiment_id, tags={"qfleet_id": qfleet_id}, run_name=name)
        self.run_id = created.info.run_id
        texts = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in run.config.items()
        }
        parameters = [
            self._mlflow.entities.Param(key, text[:MAX_MLFLOW_PARAMETER_LENGTH])
            for key, text in texts.items()
        ]
        client.log_batch(self.run_id, params=parameters)

    def on_metrics(self, run: ActiveRun, metrics: dict[str, Any]) -> None:
        """Log the numbers in `metrics`."""
        self._log_numbers(_select_numbers(metrics), metrics["env_steps"])

    def on_end(self, run: ActiveRun, summary: dict[str, Any]) -> None:
        """Log the numbers in `summary`, and end the MLflow run."""
        self._log_numbers(_select_numbers(summary, "summary."), summary["env_steps"])
        status = {"failed": "FAILED", "stopped": "KILLED"}.get(summary["status"], "FINISHED")
        self._client.set_terminated(self.run_id, status)

    def _log_numbers(self, numbers: dict[str, float], step: int) -> None:
        milliseconds = int(1000 * time.time())
        create_metric = self._mlflow.entities.Metric
        # An environment's `info` may have any keys.
        metrics = [
            create_metric(_INVALID_MLFLOW_NAME_PART.sub("_", key), value, milliseconds, step)
            for key, value in numbers.items()
        ]
        self._client.log_batch(self.run_id, metrics=metrics)


class WandbLogger(Callback):
    """Logs the settings, every metric by environment step, and the summary.

    A resumed run continues the same Weights & Biases run.

    Args:
        project: The name of the project.
        **options: Other arguments of `wandb.init`, such as `name` or `mode="offline"`.

    Attributes:
        wandb_run: The result of `wandb.init`, once the run has started.
    """

    def __init__(self, project: str = "qfleet", **options: Any) -> None:
        self._wandb = _import_tracker("wandb")
        self._options = options | {"project": project}

    def on_start(self, run: ActiveRun) -> None:
        """Start or resume the Weights & Biases run."""
        defaults = {"id": _read_run_id(run), "name": PurePath(run.path).name, "resume": "allow"}
        defaults["reinit"] = "create_new"  # The caller may have a run of its own.
        self.wandb_run = self._wandb.init(config=run.config, **defaults | self._options)
        self.wandb_run.define_metric("*", step_metric="env_steps")

    def on_metrics(self, run: ActiveRun, metrics: dict[str, Any]) -> None:
        """Log the numbers in `metrics`."""
        self.wandb_run.log(_select_numbers(metrics))

    def on_end(self, run: ActiveRun, summary: dict[str, Any]) -> None:
        """Store `summary`, and finish the Weights & Biases run."""
        self.wandb_run.summary.update(summary)
        self.wandb_run.finish(exit_code=int(summary["status"] == "failed"))
