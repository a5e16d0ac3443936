"""The run directory: a run's identity, config and status, and access to the rest."""

import math
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qfleet.config.flattening import FlatConfig, flatten_config, flatten_mapping, nest_config
from qfleet.config.loader import build_config
from qfleet.config.parser import format_yaml, read_config_file
from qfleet.config.resolution import encode_arguments, get_stored_arguments
from qfleet.storage import format_1
from qfleet.storage.backend import (
    FORMAT_VERSION,
    LATEST_WEIGHTS_FILE,
    RUN_FILE,
    STATUS_FILE,
    SUMMARY_FILE,
    StorageBackend,
)
from qfleet.storage.checkpoints import CheckpointManager
from qfleet.storage.metrics_log import MetricsLog
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import StepTime
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.serialization import Arrays

CONFIG_FILE = "config.yaml"
COMMAND_DIRECTORY = "orders"
DEMONSTRATIONS_FILE = "demonstrations.npz"
REDIS_SCHEMES = ("redis://", "rediss://")
# What the previous driver left that does not describe the resumed run.
_STALE_FILE_PATTERNS = (
    SUMMARY_FILE,
    STATUS_FILE,
    LATEST_WEIGHTS_FILE,
    f"{COMMAND_DIRECTORY}/*",
    "**/.*.partial",
)


@dataclass(frozen=True)
class RunDescription:
    """What is needed to build a run's network: its flat `config` and its environment's `spec`."""

    config: FlatConfig
    spec: EnvironmentSpec

    def to_dict(self) -> dict[str, Any]:
        """Return the form that is stored in Redis."""
        return {"config": self.config, "spaces": self.spec.to_dict()}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> RunDescription:
        """Return the description that `to_dict` stored."""
        return RunDescription(stored["config"], EnvironmentSpec.from_dict(stored["spaces"]))


def create_initial_status() -> dict[str, Any]:
    """Return the status of a run whose driver has not reported yet."""
    return {"status": "running", "env_steps": 0, "updates": 0, "components": []}


class RunDirectory:
    """The files of one run. The directory need not exist yet.

    Attributes:
        backend: Reads and writes the files.
        location: The directory's absolute path or URL.
        metrics_log: `metrics.jsonl`.
        checkpoints: `checkpoints/` and `best.npz`.
    """

    def __init__(self, backend: StorageBackend) -> None:
        self.backend = backend
        self.location = backend.location
        self.metrics_log = MetricsLog(backend)
        self.checkpoints = CheckpointManager(backend, self.metrics_log)

    def contains_run(self) -> bool:
        """Return whether a run was started here. Raises `UsageError` for an unknown format."""
        return self.backend.contains_run()

    def get_or_create_run_id(self) -> str:
        """Return the stored run's id, or a new one that `initialize_run` can store."""
        return self.backend.read_json(RUN_FILE).get("id") or uuid.uuid4().hex[:16]

    def list_stale_files(self) -> list[str]:
        """Return what the previous driver left that would not describe a resumed run."""
        return [
            name for pattern in _STALE_FILE_PATTERNS for name in self.backend.list_files(pattern)
        ]

    def initialize_run(
        self, config: Config, spec: EnvironmentSpec, run_id: str, step_time: StepTime | None = None
    ) -> None:
        """Write `config.yaml`, the files that it refers to, and `run.json`."""
        header = {
            "format": FORMAT_VERSION,
            "id": run_id,
            "spaces": spec.to_dict(),
            "user_keys": config.user_keys,
            "step_seconds": step_time
            and {"wall": step_time.wall_seconds, "cpu": step_time.cpu_seconds},
        }
        try:
            for name, arrays in get_stored_arguments(config).files.items():
                if not self.backend.list_files(name):
                    self.backend.write_arrays(name, arrays)
            with self.backend.open_for_writing(CONFIG_FILE) as file:
                file.write(format_yaml(nest_config(flatten_config(config))).encode())
            self.backend.write_json(RUN_FILE, header)  # Last, because it marks a run as existing.
        except OSError as error:
            raise UsageError(f"cannot write the run to {self.location}: {error}") from None

    def write_demonstrations(self, arrays: Arrays) -> None:
        """Store the run's preprocessed demonstrations, so that a resume need not be given them."""
        self.backend.write_arrays(DEMONSTRATIONS_FILE, arrays)

    def read_demonstrations(self) -> Arrays:
        """Return what `write_demonstrations` stored, or an empty dict.

        Raises:
            UsageError: If the file is corrupt.
        """
        if not self.backend.list_files(DEMONSTRATIONS_FILE):
            return {}
        arrays = self.backend.read_arrays(DEMONSTRATIONS_FILE)
        if not arrays:
            raise UsageError(f"{DEMONSTRATIONS_FILE} is corrupt: give the demonstrations again")
        return arrays

    def read_step_time(self) -> StepTime | None:
        """Return the step time that the stored run was planned with, if there is one."""
        stored = self.backend.read_json(RUN_FILE).get("step_seconds")
        return StepTime(stored["wall"], stored["cpu"]) if stored else None

    def read_format_version(self) -> int:
        """Return the version of the stored format."""
        return int(self.backend.read_json(RUN_FILE)["format"])

    def read_flat_config(self) -> FlatConfig:
        """Return `config.yaml` by dotted key, without importing anything that it names."""
        self.backend.download_file(CONFIG_FILE)
        content = read_config_file(self.backend.path / CONFIG_FILE, max_bytes=math.inf)
        stored = flatten_mapping(content, CONFIG_FILE)
        return format_1.migrate_config(stored) if self.read_format_version() == 1 else stored

    def read_public_config(self) -> FlatConfig:
        """Return `read_flat_config` without the credentials that format 1 may contain."""
        flat = self.read_flat_config()
        return flat | encode_arguments(flat).values

    def read_config(self) -> Config:
        """Return `config.yaml`, validated."""
        return build_config(self.read_flat_config())

    def read_spec(self) -> EnvironmentSpec:
        """Return the spaces that the run was trained on."""
        return EnvironmentSpec.from_dict(self.backend.read_json(RUN_FILE)["spaces"])

    def read_summary(self) -> dict[str, Any]:
        """Return `summary.json`, or an empty dict if the run has not ended."""
        return self.backend.read_json(SUMMARY_FILE)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Replace `summary.json`."""
        self.backend.write_json(SUMMARY_FILE, summary)

    def read_status(self) -> dict[str, Any]:
        """Return the driver's last status. If the driver has ended, it lists no components."""
        is_running = self.backend.is_locked()
        if is_running and self.backend.is_resuming():
            return create_initial_status()
        status = create_initial_status() | self.backend.read_json(STATUS_FILE)
        if is_running:
            return status
        summary = self.read_summary() or {
            "status": "killed",
            "eval_return": None,
            "eval_interval": None,
        }
        return status | summary | {"components": [], "seconds_left": None, "metrics_url": None}


def get_run_directory(location: str | os.PathLike) -> RunDirectory:
    """Return the run directory at a path or an fsspec URL, whether or not it contains a run."""
    if "://" not in os.fspath(location):
        return RunDirectory(StorageBackend(location))
    from qfleet.storage.remote_backend import RemoteBackend  # fsspec is slow to import.

    return RunDirectory(RemoteBackend(os.fspath(location)))


def open_run_directory(location: str | os.PathLike) -> RunDirectory:
    """Return the run directory at `location`. Raises `UsageError` unless it contains a run."""
    if os.fspath(location).startswith(REDIS_SCHEMES):
        raise UsageError("this command needs the run's directory, not its address in Redis")
    directory = get_run_directory(location)
    if not directory.contains_run():
        raise UsageError(f"{directory.location} is not a qfleet run: it has no {RUN_FILE}")
    return directory


def resolve_output_directory(output_directory: str | os.PathLike | None, name: str) -> str:
    """Return the location to which a run or a sweep is written.

    A submitted Ray job runs in a temporary copy of its working directory, so there a relative path
    is resolved against `~/qfleet`.

    Args:
        output_directory: What the user gave. Default: a new directory under `runs/`.
        name: The start of the default directory's name.

    Raises:
        UsageError: If the path is inside a Ray job's temporary directory.
    """
    default = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    location = os.fspath(output_directory or default)
    if "://" in location:
        return location
    path = Path(location).expanduser()
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return str(path.absolute())  # An environment may change the working directory.
    if not path.is_absolute():
        return str(Path("~/qfleet").expanduser() / path)
    if "runtime_resources" in path.resolve().parts:
        raise UsageError(
            f"--out {location} is in the job's temporary directory, which Ray deletes: "
            "give a persistent path"
        )
    return location
