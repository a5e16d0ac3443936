"""The process that steps some of a pool's environments. It imports neither torch nor Ray."""

import faulthandler
import os
import pickle
import signal
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from qfleet_actors.envs.batching import create_batched_env
from qfleet_actors.envs.pool.fork_server import serve_forks
from qfleet_actors.envs.pool.protocol import (
    EMPTY_MESSAGE,
    BatchDescription,
    ReplyKind,
    SharedArrays,
    StepDetails,
    WorkerSetup,
)
from qfleet_actors.envs.recovery import RecoveryPolicy
from qfleet_actors.envs.vector_adapter import VectorEnvAdapter
from qfleet_core.credentials import register_credential
from qfleet_core.errors import RunError, UsageError
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.global_rng import seed_global_generators

HEARTBEAT_INTERVAL_SECONDS = 0.1


class _Disconnected(BaseException):
    """The pool has gone. It must not be handled as a failure of an environment."""


class EnvironmentWorker:
    """Serves the requests on `connection`. Each names one of its public methods."""

    def __init__(self, connection: Connection, memory_descriptor: int) -> None:
        self._connection = connection
        self._memory_descriptor = memory_descriptor
        self._cleanup = ExitStack()
        self._last_heartbeat_time = 0.0

    def serve_requests(self) -> None:
        """Return, with the environments closed, when the pool closes the connection."""
        with self._connection, self._cleanup, suppress(EOFError, ConnectionError, _Disconnected):
            while True:
                request = self._connection.recv_bytes()
                self._last_heartbeat_time = time.monotonic()
                try:
                    name, *arguments = pickle.loads(request) if request else ("step",)
                    result = getattr(self, name)(*arguments)
                except (RunError, UsageError) as error:
                    self._send_reply(ReplyKind.ERROR, error)
                except Exception, SystemExit:
                    self._send_reply(ReplyKind.ERROR, traceback.format_exc())
                else:
                    self._send_reply(ReplyKind.RESULT, result)

    def create_envs(
        self, setup: WorkerSetup, env_count: int, first_env_index: int
    ) -> BatchDescription:
        """Create the environments, as `create_batched_env` does."""
        for credential in setup.credentials:
            register_credential(credential)
        if setup.registration:
            gymnasium.registry.setdefault(setup.registration.id, setup.registration)
        # Every fork starts with the same state.
        seed_global_generators(np.random.default_rng([setup.options["seed"], first_env_index]))
        envs = self._envs = create_batched_env(
            setup.settings,
            env_count,
            first_env_index,
            recovery_policy=RecoveryPolicy(self._send_heartbeat, self._report_failure),
            **setup.options,
        )
        self._cleanup.callback(envs.close)
        is_vector = isinstance(envs, VectorEnvAdapter)
        return BatchDescription(
            envs.env_count, envs.spec, envs.max_episode_steps, envs.is_same_step, is_vector
        )

    def reset(self, seed: int, pool_env_count: int, rows: slice) -> EnvironmentSpec:
        """Map this worker's `rows` of shared memory, and reset. Return the spec, with any mask."""
        envs = self._envs
        self._arrays = SharedArrays(self._memory_descriptor, envs.spec, pool_env_count, rows)
        seed_global_generators(np.random.default_rng([seed, 1]))
        self._write_observations(envs.reset(seed))
        return envs.spec

    def step(self) -> StepDetails | None:
        """Take the actions in shared memory, and write the results there."""
        arrays = self._arrays
        envs = self._envs
        envs.active_indices = set(arrays.is_active.nonzero()[0].tolist())
        result = envs.step(arrays.actions.copy())  # An environment may keep its action.
        self._write_observations(result.leaves)
        arrays.reward[:] = result.reward
        arrays.terminated[:] = result.terminated
        arrays.truncated[:] = result.truncated
        done_indices = (result.terminated | result.truncated).nonzero()[0].tolist()
        if not done_indices and result.failed is None:
            return None
        final_infos = {index: envs.get_numeric_info(index) for index in done_indices}
        return StepDetails(final_infos, result.failed, result.final_leaves)

    def call_method(self, name: str, *arguments: Any) -> Any:
        """Return the result of a method of the `BatchedEnv`."""
        return getattr(self._envs, name)(*arguments)

    def _write_observations(self, leaves: list[np.ndarray]) -> None:
        for shared_leaf, leaf in zip(self._arrays.leaves, leaves, strict=False):
            shared_leaf[:] = leaf
        if self._envs.lives is not None:
            self._arrays.lives[:] = self._envs.lives

    def _send_heartbeat(self) -> None:
        if (now := time.monotonic()) > self._last_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
            self._last_heartbeat_time = now
            self._send_reply(ReplyKind.HEARTBEAT, None)

    def _report_failure(self, cause: str) -> None:
        self._send_reply(ReplyKind.ENV_FAILURE, cause)

    def _send_reply(self, kind: ReplyKind, content: Any) -> None:
        is_empty = kind is ReplyKind.RESULT and content is None
        try:
            self._connection.send_bytes(
                EMPTY_MESSAGE if is_empty else pickle.dumps((kind, content))
            )
        except ConnectionError:
            raise _Disconnected from None


def main(server_descriptor: int, memory_descriptor: int) -> None:
    """Run the fork server and, in each of its forks, a worker."""
    os.set_inheritable(memory_descriptor, False)
    connection = serve_forks(server_descriptor)
    if not connection:
        return

    def configure_forked_child() -> None:
        connection.close()  # Otherwise the pool would not notice this worker's death.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=configure_forked_child)
    faulthandler.enable()  # A crash in native code then shows the environment's line.
    EnvironmentWorker(connection, memory_descriptor).serve_requests()
