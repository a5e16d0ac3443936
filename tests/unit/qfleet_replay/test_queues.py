import numpy as np
import pytest

from qfleet_core.data.messages import ExperienceMessage
from qfleet_core.errors import RunError
from qfleet_replay.queues import AsynchronousQueue, SynchronousQueue
from tests.support.components import create_plan


def create_rollout_message(actor_index, weights_version):
    """Return a message whose experience only identifies its actor."""
    return ExperienceMessage(actor_index, weights_version, {"actor": np.array([actor_index])})


class QueueHarness:
    """A synchronous queue for three actors on Ray, with a clock that reads `seconds`."""

    def __init__(self):
        self.seconds = 0
        plan = create_plan(preset="ppo", runner="ray", actors__count=3)
        self.queue = SynchronousQueue(plan, 0, clock=lambda: self.seconds)

    def insert_and_sample(self, actor_indices, weights_version):
        """Insert a rollout of each actor. Return the actors in the next sample, if there is one."""
        for actor_index in actor_indices:
            assert self.queue.insert(create_rollout_message(actor_index, weights_version))
        sample = self.queue.sample(0)
        return sample and sample.data["actor"].tolist()


def test_synchronous_queue_before_the_timeout_waits_for_every_actor():
    harness = QueueHarness()
    assert harness.insert_and_sample([0, 1], weights_version=0) is None
    assert harness.insert_and_sample([2], weights_version=0) == [0, 1, 2]


def test_synchronous_queue_with_message_without_experience_raises():
    with pytest.raises(RunError, match="the adder of actor 2 returned None"):
        QueueHarness().queue.insert(ExperienceMessage(2, 0, None))


def test_synchronous_queue_with_failed_actor_delays_only_one_iteration():
    harness = QueueHarness()
    assert harness.insert_and_sample([0, 1], weights_version=0) is None
    harness.seconds = 2.1
    assert harness.insert_and_sample([], weights_version=0) == [0, 1]
    assert harness.insert_and_sample([0, 1], weights_version=8) == [0, 1]


def test_synchronous_queue_with_late_rollout_drops_it_and_waits_for_that_actor_again():
    harness = QueueHarness()
    harness.insert_and_sample([0, 1], weights_version=0)
    harness.seconds = 2.1
    harness.insert_and_sample([], weights_version=0)
    assert harness.insert_and_sample([2], weights_version=0) is None
    assert harness.insert_and_sample([0, 1], weights_version=8) is None
    assert harness.insert_and_sample([2], weights_version=8) == [0, 1, 2]
    assert harness.queue.get_stats()["dropped"] == 1


def test_asynchronous_queue_holds_one_message_per_actor_and_never_waits():
    queue = AsynchronousQueue(create_plan(preset="a3c", actors__count=2), 0)
    assert queue.insert(create_rollout_message(1, 0))
    assert queue.sample(0).batch_count == 1
    assert [queue.insert(create_rollout_message(1, 0)) for _ in range(3)] == [True, True, False]
    assert queue.sample(0).batch_count == 2
    assert queue.sample(0) is None
