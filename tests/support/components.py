"""Builds plans, actors, shards and samples without a runner."""

import copy

import numpy as np
import torch

from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_actors.actor import Actor
from qfleet_core.data.buffer import create_buffer
from qfleet_core.data.messages import ExperienceMessage, Sample, Segment
from qfleet_core.utils.trees import map_leaves
from qfleet_learner.device_transfer import BatchLoader
from qfleet_learner.learner import Learner
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.runs import convert_to_dotted_keys


def create_plan(env="CartPole-v1", preset="apex", **settings):
    """Return the plan of a local run. `env__stack=4` sets `env.stack`."""
    overrides = {"env.id": env, "runner": "local"} | convert_to_dotted_keys(settings)
    return prepare_run(load_config(preset, overrides))


def create_actor(plan, index=0):
    """Return an actor that has its own random initialization as version 0."""
    actor = Actor(plan, index)
    actor.load_weights(actor.flat_weights.get_weights(0))
    return actor


def read_all_transitions(shard, spec):
    """Return every transition in `shard` as a decompressed `TransitionBatch` of arrays."""
    indices = shard.tree.leaves.nonzero()[0]
    data, stack_indices = shard.ring.read_transitions(indices, np.ones(len(indices)))
    sample = Sample(data, compressed_stacks=shard.ring.read_compressed_stacks(stack_indices))
    (batch,) = BatchLoader(spec, torch.device("cpu")).load_batches(sample)
    return map_leaves(torch.Tensor.numpy, batch)


def collect_transitions(plan, segment_count=1):
    """Return the transitions that a shard holds after an actor's first segments, in order."""
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    for _ in range(segment_count):
        assert shard.insert(actor.collect_segment(0))
    return read_all_transitions(shard, plan.spec)


def collect_first_sample(plan):
    """Return the first sample that a new learner of `plan` would get."""
    actor = Actor(plan, 0)
    buffer = create_buffer(plan, 0)
    actor.load_weights(Learner(plan).get_weights())
    while not (sample := buffer.sample(0)):
        buffer.insert(actor.collect_segment(0))
    return sample


def copy_sample(sample):
    return copy.deepcopy(sample)


def create_message(count, priorities=None, first_reward=0):
    """Return `count` transitions with consecutive rewards. Each is its own next observation."""
    segment = Segment(
        frames={"vector": np.zeros((count, 1), np.float32)},
        compressed_frames={},
        frame_indices=np.arange(count),
        history_length=np.zeros(count, np.uint8),
        bootstrap_offset=np.zeros(count, np.uint8),
        action=np.zeros((count, 1), np.int64),
        reward=first_reward + np.arange(count, dtype=np.float32),
        discount=np.zeros(count, np.float32),
        priorities=None if priorities is None else np.float32(priorities),
    )
    return ExperienceMessage(actor_index=0, weights_version=0, experience=segment)


def set_constant_output(network, outputs):
    """Make the network's output layer return `outputs` for every observation."""
    with torch.no_grad():
        network.output_layer.weight.zero_()
        network.output_layer.bias.copy_(torch.tensor(outputs))
