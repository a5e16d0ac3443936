"""A batch of environments that worker processes step in parallel."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from tempfile import TemporaryFile
from typing import Any

import gymnasium
import numpy as np

from qfleet_actors.envs.base import BatchedEnv, Info, StepResult
from qfleet_actors.envs.batching import create_batched_env
from qfleet_actors.envs.factory import has_thread_pool
from qfleet_actors.envs.pool.fork_server import ForkServer
from qfleet_actors.envs.pool.protocol import (
    BatchDescription,
    SharedArrays,
    StepDetails,
    WorkerSetup,
)
from qfleet_actors.envs.pool.worker_client import WorkerClient
from qfleet_actors.envs.recovery import RecoveryPolicy, WorkerFailure
from qfleet_core.data.messages import Stats
from qfleet_core.errors import RunError
from qfleet_core.run_plan import EnvCall
from qfleet_core.settings import Config, EnvSettings

# Workers start together and compete for the cores, so each adds this to the timeout of a start.
STARTUP_SECONDS_PER_WORKER = 5
MAX_CLOSE_SECONDS = 30


def create_parallel_envs(
    config: Config,
    settings: EnvSettings,
    env_count: int,
    first_env_index: int,
    recovery_policy: RecoveryPolicy,
    **options: Any,
) -> BatchedEnv:
    """Create environments on `actors.workers` processes or, if they have a thread pool, threads.

    The other arguments and `options` are those of `create_batched_env`.
    """
    worker_count = min(config.actors.workers or 0, env_count)
    options["seed"] = config.seed
    if not worker_count or has_thread_pool(settings):
        options |= {"recovery_policy": recovery_policy, "thread_count": max(worker_count, 1)}
        return create_batched_env(settings, env_count, first_env_index, **options)
    registration = gymnasium.registry.get(settings.id) if isinstance(settings.id, str) else None
    credentials = config.stored_arguments.credentials if config.stored_arguments else set()
    setup = WorkerSetup(settings, registration, options, credentials)
    timeout_seconds = config.actors.timeout or math.inf
    return EnvironmentPool(
        setup, env_count, first_env_index, worker_count, timeout_seconds, recovery_policy
    )


class EnvironmentPool(BatchedEnv):
    """Gives the same results as `create_batched_env`, for any number of workers.

    A worker rebuilds an instance that raises. If the worker itself dies or hangs, it is replaced,
    and only its own environments start new episodes.

    Args:
        setup: Describes the environments.
        env_count: Their number.
        first_env_index: The run-wide index of the first one.
        worker_count: The number of processes. A `VectorEnv` needs 1.
        timeout_seconds: The time after which a call of an environment counts as hung.
        recovery_policy: Handles the failures of workers, and is told of those within them.

    Attributes:
        workers: The connection to each worker.

    Raises:
        RunError: If a worker cannot create its environments.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        env_count: int,
        first_env_index: int,
        worker_count: int,
        timeout_seconds: float,
        recovery_policy: RecoveryPolicy,
    ) -> None:
        self.workers: list[WorkerClient] = []
        self.recovery_policy = recovery_policy
        self._setup = setup
        self._first_env_index = first_env_index
        self._timeout_seconds = timeout_seconds
        self._startup_seconds = timeout_seconds + STARTUP_SECONDS_PER_WORKER * worker_count
        self._final_infos: dict[int, Stats] = {}
        bounds = [env_count * index // worker_count for index in range(worker_count + 1)]
        self._rows = [slice(start, stop) for start, stop in pairwise(bounds)]
        with ExitStack() as cleanup:
            # The file has no name, so nothing is left behind however the run ends.
            memory_descriptor = cleanup.enter_context(TemporaryFile(dir="/dev/shm")).fileno()
            self._server = ForkServer(memory_descriptor)
            cleanup.callback(self._server.close)
            cleanup.callback(self._disconnect_workers)
            batch = self._start_workers()
            self._is_vector = batch.is_vector
            if batch.is_vector:  # It may ignore the requested count.
                env_count = batch.env_count
                self._rows = [slice(0, env_count)]
            super().__init__(env_count, batch.spec, batch.max_episode_steps, recovery_policy)
            self.is_same_step = batch.is_same_step
            self._arrays = SharedArrays(memory_descriptor, batch.spec, env_count)
            self.lives = self._arrays.lives
            self._cleanup = cleanup.pop_all()

    def reset(self, seed: int) -> list[np.ndarray]:
        """Reset environment i with `seed + i`."""
        self._seed = seed
        self._discard_pending_results()
        for worker, rows in zip(self.workers, self._rows, strict=True):
            worker.send_request("reset", seed + rows.start, self.env_count, rows)
        for _, spec in self._receive_results():
            if not isinstance(spec, WorkerFailure):
                self.spec = spec
        return self._get_leaves()

    def step(self, actions: np.ndarray) -> StepResult:
        """Step all workers that have an active environment, and wait for them."""
        self._step_count += 1
        self._discard_pending_results()
        arrays = self._arrays
        arrays.actions[:] = actions
        are_all_active = arrays.is_active[:] = len(self.active_indices) == self.env_count
        if not are_all_active:
            arrays.is_active[list(self.active_indices)] = True
        self._clear_outcomes(slice(None))
        for worker, rows in zip(self.workers, self._rows, strict=True):
            if are_all_active or arrays.is_active[rows].any():
                worker.send_request()
        self._final_infos = {}
        failed = np.zeros(self.env_count, bool)
        final_leaves = None
        for rows, details in self._receive_results():
            if isinstance(details, WorkerFailure):
                failed[rows] = True
                self._clear_outcomes(rows)
            elif isinstance(details, StepDetails):
                failed[rows] = False if details.failed is None else details.failed
                final_leaves = details.final_leaves
                self._final_infos |= {rows.start + i: v for i, v in details.final_infos.items()}
        return StepResult(
            self._get_leaves(),
            arrays.reward.copy(),
            arrays.terminated.copy(),
            arrays.truncated.copy(),
            failed if failed.any() else None,
            final_leaves,
        )

    def get_info(self, index: int) -> Info:
        """Return the numeric entries of `info` if the episode has just ended, otherwise nothing."""
        return self._final_infos.get(index, {})

    def render(self) -> Any:
        """Return the first environment's rendering."""
        self._discard_pending_results()
        self.workers[0].send_request("call_method", "render")
        try:
            return self.workers[0].receive_result(self._timeout_seconds)
        except WorkerFailure as failure:
            raise RunError(f"an environment failed to render: {failure}") from None

    def close(self) -> None:
        """Close the environments, and kill whatever they leave running."""
        self._cleanup.close()

    def get_state(self) -> Any:
        """Return the state that the same environments would have in this process."""
        states = self._call_all_workers("get_state", [()] * len(self.workers))
        if None in states:
            return None
        return states[0] if self._is_vector else [entry for state in states for entry in state]

    def restore_state(self, state: Any) -> bool:
        """Restore each worker's part of `state`."""
        parts = [(state,)] if self._is_vector else [(state[rows],) for rows in self._rows]
        return all(self._call_all_workers("restore_state", parts))

    def _send_calls(self, calls: Sequence[EnvCall]) -> None:
        self._discard_pending_results()
        self._call_all_workers("call_envs", [(calls,)] * len(self.workers))

    def _get_action_mask(self, index: int) -> Any:
        return self._arrays.leaves[-1][index] if self.spec.has_action_mask else None

    def _get_leaves(self) -> list[np.ndarray]:
        return self._arrays.leaves[: len(self.spec.observations) + self.spec.has_action_mask]

    def _clear_outcomes(self, rows: slice) -> None:
        for array in (self._arrays.reward, self._arrays.terminated, self._arrays.truncated):
            array[rows] = 0

    def _request_envs(self, worker: WorkerClient, rows: slice) -> None:
        first_env_index = self._first_env_index + rows.start
        worker.send_request("create_envs", self._setup, rows.stop - rows.start, first_env_index)

    def _start_workers(self) -> BatchDescription:
        try:
            for rows in self._rows:
                self.workers.append(WorkerClient(self._server, self.recovery_policy))
                self._request_envs(self.workers[-1], rows)
            batches = [worker.receive_result(self._startup_seconds) for worker in self.workers]
        except (WorkerFailure, ConnectionError) as failure:
            raise RunError(
                "an environment could not be created in a worker process, which actors.workers=0 "
                f"avoids: {failure}"
            ) from None
        return batches[0]

    def _replace_worker(self, index: int, seed: int) -> None:
        rows = self._rows[index]
        self.workers[index].kill()
        worker = self.workers[index] = WorkerClient(self._server, self.recovery_policy)
        self._request_envs(worker, rows)
        worker.receive_result(self._startup_seconds)
        if self.env_calls:
            worker.send_request("call_method", "call_envs", self.env_calls)
            worker.receive_result(self._timeout_seconds)
        worker.send_request("reset", seed, self.env_count, rows)
        self.spec = worker.receive_result(self._timeout_seconds)

    def _receive_results(self) -> Iterator[tuple[slice, Any]]:
        """Yield the rows and result of each busy worker or, once it is replaced, its failure."""
        for index, rows in enumerate(self._rows):
            if self.workers[index].is_busy:
                try:
                    result = self.workers[index].receive_result(self._timeout_seconds)
                except WorkerFailure as failure:
                    result = failure
                    self._recover_env(index, failure, partial(self._replace_worker, index))
                yield rows, result
        self.recovery_policy.send_heartbeat()

    def _discard_pending_results(self) -> None:
        """Wait for the requests of a call that was interrupted."""
        if any(worker.is_busy for worker in self.workers):
            list(self._receive_results())

    def _call_all_workers(self, method_name: str, arguments: list[tuple]) -> list[Any]:
        """Return each worker's result, or None if it failed. The next step then replaces it."""
        results: list[Any] = [None] * len(self.workers)
        if any(worker.is_busy for worker in self.workers):
            return results
        for worker, worker_arguments in zip(self.workers, arguments, strict=True):
            worker.send_request("call_method", method_name, *worker_arguments)
        for index, worker in enumerate(self.workers):
            with suppress(WorkerFailure):
                results[index] = worker.receive_result(self._timeout_seconds)
        return results

    def _disconnect_workers(self) -> None:
        for worker in self.workers:
            worker.request_exit()
        for worker in self.workers:
            worker.disconnect(min(self._timeout_seconds, MAX_CLOSE_SECONDS))
