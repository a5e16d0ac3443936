"""Adds and removes Ray nodes during a run, and prints where the workers were placed, as JSON.

Run it as a process of its own: `python -m tests.support.cluster_scenario`.
"""

import json
import os
from collections import Counter
from contextlib import closing

import gymnasium
import ray
from ray.cluster_utils import Cluster

import qfleet
from qfleet.config.loader import load_config
from qfleet.runners.messages import Role
from qfleet.runners.ray.connection import connect_to_cluster
from qfleet.system.signals import StopRequest
from qfleet.trainer.planner import prepare_run
from tests.support.ray_runs import InstrumentedRayRunner, ProcessInfoWrapper


class LabeledCluster:
    """Several Ray nodes on this machine, each with a label. Their GPUs are only declared."""

    def __init__(self):
        self.cluster = Cluster()
        self._nodes = {}

    def add_node(self, label, **options):
        self._nodes[label] = self.cluster.add_node(object_store_memory=100_000_000, **options)

    def remove_node(self, label):
        self.cluster.remove_node(self._nodes[label], allow_graceful=False)

    def count_placements(self, runner):
        labels = {node.node_id[:8]: label for label, node in self._nodes.items()}
        return Counter(
            f"{status.role} on {labels[status.node.rpartition('/')[2]]}"
            for status in runner.get_worker_statuses()
            if status.role is not Role.EVALUATOR
        )


def get_startup_error(name, overrides):
    overrides = {"env.id": "CartPole-v1", "cluster.wait_seconds": 0} | overrides
    try:
        qfleet.train("apex", overrides, f"runs/{name}", quiet=True)
    except qfleet.UsageError as error:
        return str(error)
    return None


def create_elastic_plan():
    overrides = {
        "env.id": lambda: ProcessInfoWrapper(gymnasium.make("CartPole-v1")),
        "learner.count": 2,
        "replay.shards": 2,
        "network.hidden": [256, 256],  # These weights are published by reference.
    }
    with connect_to_cluster() as resources:
        return prepare_run(load_config("apex", overrides), resources)


def get_visible_gpus(learner):
    return ray.get(learner.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]))


def observe_run(nodes, runner):
    observations = {}
    runner.start(StopRequest())
    runner.advance_until(lambda: runner.update_count)
    observations["initial"] = nodes.count_placements(runner)
    observations["free_gpus"] = ray.available_resources().get("GPU", 0)
    learners = [runner.get_process(Role.LEARNER, index) for index in range(2)]
    observations["learner_gpus"] = sorted(map(get_visible_gpus, learners))
    observations["actor_hides_gpus"] = runner.list_stat(Role.ACTOR, "info.hides_gpus")

    nodes.add_node("late", num_cpus=1)
    runner.advance_until(lambda: sum(v > 0 for v in runner.list_stat(Role.ACTOR, "version")) == 2)
    observations["after_growth"] = nodes.count_placements(runner)

    nodes.add_node("spare", num_cpus=0, num_gpus=2)
    nodes.remove_node("gpu")
    runner.advance_until(lambda: runner.restart_log.count >= 3)
    runner.advance_until(lambda: all(status.pid for status in runner.get_worker_statuses()))
    update_count = runner.update_count
    runner.advance_until(lambda: runner.update_count > update_count + 20)
    runner.advance_until(lambda: len(runner.list_statuses(Role.BUFFER)) == 2)
    observations["after_failure"] = nodes.count_placements(runner)
    return observations


def main():
    nodes = LabeledCluster()
    try:
        nodes.add_node("head", num_cpus=0, include_dashboard=False)
        nodes.add_node("gpu", num_cpus=2, num_gpus=2)
        nodes.add_node("cpu", num_cpus=1)
        ray.init(address=nodes.cluster.address)
        observations = {
            "cpu_error": get_startup_error("cpus", {"actors.count": 8}),
            "gpu_error": get_startup_error("gpus", {"actors.count": 1, "learner.count": 4}),
        }
        with closing(InstrumentedRayRunner(create_elastic_plan(), None)) as runner:
            observations |= observe_run(nodes, runner)
    finally:
        ray.shutdown()
        nodes.cluster.shutdown()
    print("\n" + json.dumps(observations))


if __name__ == "__main__":
    main()
