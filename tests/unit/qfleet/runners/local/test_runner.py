from contextlib import closing

from qfleet.runners.local.runner import LocalRunner
from qfleet.system.signals import StopRequest
from tests.support.components import create_plan


def record_senders(buffer):
    """Replace `buffer.insert`, and return the list that receives each message's actor index."""
    actor_indices = []

    def insert(message):
        actor_indices.append(message.actor_index)
        return True

    buffer.insert = insert
    return actor_indices


def test_local_runner_with_two_shards_sends_each_actors_segments_to_both():
    plan = create_plan(actors__count=2, replay__shards=2, replay__ratio=None)
    with closing(LocalRunner(plan, initial_state=None)) as runner:
        runner.start(StopRequest())
        senders_by_shard = [record_senders(buffer) for buffer in runner.buffers]
        for _ in range(8):
            runner.advance()
    assert [sorted(senders) for senders in senders_by_shard] == [[0, 0, 1, 1]] * 2
