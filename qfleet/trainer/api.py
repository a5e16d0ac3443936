"""`qfleet.train`."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from qfleet.callbacks.base import Callback
from qfleet.callbacks.dispatcher import CallbackDispatcher, create_callbacks
from qfleet.callbacks.link import CallbackLink
from qfleet.config.loader import load_config
from qfleet.config.resolution import resolve_arguments
from qfleet.metrics.console import ConsoleSink
from qfleet.metrics.sink import MetricsSink
from qfleet.runners.ray.connection import connect_to_cluster, is_connected
from qfleet.storage.run_directory import (
    RunDirectory,
    get_run_directory,
    open_run_directory,
    resolve_output_directory,
)
from qfleet.system.process_cleanup import kill_children_on_exit
from qfleet.system.process_setup import is_process_claimed
from qfleet.system.working_directory import allow_working_directory_imports
from qfleet.trainer.resume import is_run_complete, validate_resume_config, validate_resume_spec
from qfleet.trainer.run_summary import Run
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.serialization import Arrays
from qfleet_core.utils.working_directory import preserve_working_directory

logger = logging.getLogger("qfleet")


@allow_working_directory_imports()
def train(
    preset_or_file: str | os.PathLike | Config,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    quiet: bool = False,
    *,
    callbacks: Sequence[Callback] = (),
    demonstrations: Iterable[Mapping[str, Any]] | None = None,
) -> Run:
    """Train a policy, or resume the run in `out`.

    Args:
        preset_or_file: The name of a preset, such as `cartpole/apex`; a YAML or JSON file; or a
            `qfleet.settings.Config`.
        overrides: Settings by dotted key, such as `{"algorithm.lr": 3e-4}`. `env.id` may be a
            callable that returns an environment.
        out: The run directory, as a path or an fsspec URL. Default: a new one under `runs/`.
        quiet: Print nothing.
        callbacks: They run after those of the `callbacks` setting, in this process.
        demonstrations: Episodes to learn from. Each has Minari's fields: `observations` (one more
            than the steps), `actions`, `rewards`, `terminations` and `truncations`.

    Returns:
        The run's summary. If the run in `out` is already complete, nothing is trained.

    Raises:
        UsageError: If the config or the environment is invalid.
        RunError: If training fails.
        KeyboardInterrupt: After saving, on SIGINT or SIGTERM.
        Exception: After saving, whatever a callback raised.
    """
    config = resolve_arguments(load_config(preset_or_file, overrides))
    if config.init and "://" not in config.init:
        config.init = str(Path(config.init).expanduser().absolute())
    if isinstance(demonstrations, Mapping):
        raise UsageError("demonstrations must be a list of episodes, and not one episode")
    episodes = None if demonstrations is None else list(demonstrations)
    dispatcher = CallbackDispatcher(create_callbacks([*config.callbacks, *callbacks]))
    location = resolve_output_directory(out, _get_run_name(preset_or_file))
    console = ConsoleSink(config.steps, quiet)
    with dispatcher.run_in_background(), console.open_display():
        if config.runner == "local" or is_process_claimed() or is_connected():
            link = CallbackLink(dispatcher.events.put)
            dispatcher.send_command = link.commands.put
            callback_link = link if dispatcher.has_callbacks else None
            return _train_in_this_process(config, location, episodes, console, callback_link)
        from qfleet.trainer.child_process import run_in_child_process

        function = partial(_train_in_this_process, config, location, episodes)
        run: Run = run_in_child_process(function, console, dispatcher)
        return run


def _get_run_name(source: str | os.PathLike | Config) -> str:
    if isinstance(source, Config):
        return source.algorithm.name.rpartition(":")[2]
    return Path(source).stem


def _train_in_this_process(
    config: Config,
    location: str,
    episodes: list[Mapping[str, Any]] | None,
    console: MetricsSink,
    callbacks: CallbackLink | None,
) -> Run:
    # Imported after the config is validated, so that a config error is reported quickly.
    from qfleet.trainer.planner import prepare_run
    from qfleet.trainer.session import execute_run

    with ExitStack() as stack:
        stack.enter_context(kill_children_on_exit())
        stack.enter_context(preserve_working_directory())
        cluster_resources = None
        if config.runner == "ray":
            cluster_resources = stack.enter_context(connect_to_cluster())
        directory = get_run_directory(location)
        if directory.contains_run():
            validate_resume_config(directory, config)
        stored_spec = _read_inherited_spec(directory, config)
        plan = prepare_run(config, cluster_resources, stored_spec, directory.read_step_time())
        stack.enter_context(directory.backend.acquire_lock())
        if directory.contains_run():
            validate_resume_config(directory, plan.config)  # Another driver may just have ended.
            validate_resume_spec(directory, plan.spec)
            if is_run_complete(directory, plan.config):
                logger.info("%s is already complete", directory.location)
                return _create_run(directory, directory.read_summary())
        plan.demonstrations = _load_demonstrations(plan, directory, episodes)
        return _create_run(directory, execute_run(plan, directory, console, callbacks))


def _load_demonstrations(
    plan: RunPlan, directory: RunDirectory, episodes: list[Mapping[str, Any]] | None
) -> Arrays:
    """Return the stored form of the demonstrations that are given, or else of the stored run's."""
    if episodes is None and not plan.config.demonstrations.path:
        return directory.read_demonstrations()
    from qfleet.trainer.demonstration_loader import load_demonstrations  # It imports torch.

    return load_demonstrations(plan, episodes).to_arrays()


def _read_inherited_spec(directory: RunDirectory, config: Config) -> EnvironmentSpec | None:
    """Return the spec of the run whose weights this one starts from, if there is one."""
    if directory.contains_run():
        return directory.read_spec()
    return open_run_directory(config.init).read_spec() if config.init else None


def _create_run(directory: RunDirectory, summary: dict[str, Any]) -> Run:
    backend = directory.backend
    return Run(
        path=backend.location if backend.is_remote else backend.path,
        status=summary["status"],
        env_steps=summary["env_steps"],
        updates=summary["updates"],
        seconds=summary["seconds"],
        eval_return=summary["eval_return"],
        restarts=summary["restarts"],
        warnings=summary.get("warnings", []),
        eval_interval=summary.get("eval_interval") and tuple(summary["eval_interval"]),
        eval_episodes=summary.get("eval_episodes", 0),
        eval_cut=summary.get("eval_cut", 0),
        eval_failed=summary.get("eval_failed", 0),
        eval_deterministic=summary.get("eval_deterministic", True),
    )
