"""Drives a real `RayRunner` step by step, without a driver."""

import math
import os
import signal
from contextlib import closing, contextmanager

import gymnasium
import pytest

from qfleet.runners.ray import status_monitor
from qfleet.runners.ray.runner import RayRunner
from qfleet.system.signals import StopRequest
from tests.support.components import create_plan
from tests.support.processes import wait_until


class InstrumentedRayRunner(RayRunner):
    def list_stat(self, role, name):
        """Return the statistic `name` of each worker of `role`, or None where it is missing."""
        return [status.stats.get(name) for status in self.list_statuses(role)]

    def list_statuses(self, role):
        return [status for status in self.get_worker_statuses() if status.role is role]

    def get_pid(self, role, index=0):
        """Return a worker's process id, or 0 if no live process has reported."""
        return next((s.pid for s in self.list_statuses(role) if s.index == index), 0)

    def get_process(self, role, index=0):
        """Return a worker's Ray actor handle."""
        return self.supervisor.registry.get_worker(role, index).process

    def advance_until(self, condition):
        def advance_and_check():
            self.advance()
            return condition()

        wait_until(advance_and_check)

    def wait_for_progress(self):
        """Advance until actors and learners have both done more work."""
        update_count = self.update_count
        env_steps = self.env_steps
        self.advance_until(
            lambda: self.update_count > update_count + 100 and self.env_steps > env_steps
        )

    def kill_and_wait_for_replacement(self, role, index=0):
        old_pid = self.get_pid(role, index)
        assert old_pid
        os.kill(old_pid, signal.SIGKILL)
        self.advance_until(lambda: self.get_pid(role, index) not in (0, old_pid))

    @contextmanager
    def suspend_workers(self, role, *indices):
        """Stop processes within this context. A stopped shard is not replaced meanwhile."""
        pids = [self.get_pid(role, index) for index in indices]
        assert all(pids)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(status_monitor, "RESPONSE_TIMEOUT_SECONDS", math.inf)
            try:
                yield
            finally:
                for pid in pids:
                    os.kill(pid, signal.SIGCONT)


@contextmanager
def start_ray_runner(*arguments, **settings):
    """Yield a started runner of an endless run. The parameters are those of `create_plan`."""
    plan = create_plan(*arguments, runner="ray", steps=10**9, **settings)
    with closing(InstrumentedRayRunner(plan, None)) as runner:
        runner.start(StopRequest())
        yield runner


class ProcessInfoWrapper(gymnasium.Wrapper):
    """Reports facts about its process in `info`. An actor shows them as `info.*` statistics."""

    def step(self, action):
        import torch

        *result, info = self.env.step(action)
        hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return *result, info | {"threads": torch.get_num_threads(), "hides_gpus": int(hides_gpus)}
