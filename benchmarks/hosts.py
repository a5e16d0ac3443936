"""Training across three hosts, through network faults, and under Ray's autoscaler.

Usage: python -m benchmarks.hosts [--list] [GROUP...]

`tests/support/hosts.py` describes the hosts that it needs.
"""

import os
import signal
import sys
import time
from statistics import fmean

import psutil

from benchmarks.commands import fit_step_rate
from benchmarks.groups import Group, run_groups
from qfleet.control.commands import change_settings
from tests.support.hosts import HostCluster, list_hosts, partition_host, wait_for_summary
from tests.support.processes import TrainingProcess, wait_until
from tests.support.runs import QFLEET_COMMAND, read_metric_lines

HOSTS = (1, 2, 3)
PARTITION_SECONDS = 60
LINK_DELAY_MILLISECONDS = 20
RATE_SECONDS = 15
OUTAGE_SECONDS = 120
SLOW_STEP_SECONDS = 0.05
SLOW_TARGET_RETURN = 150
SLOW_TIMEOUT_SECONDS = 240
ENDLESS_RUN = ("stop.return=null", "steps=1e7", "seed=1")


def start_nodes(cluster: HostCluster, *cpu_counts: int, has_jobs: bool = False) -> None:
    head_options = ["--dashboard-host=10.77.0.1" if has_jobs else "--include-dashboard=false"]
    for host, cpu_count in zip(HOSTS, cpu_counts, strict=False):
        cluster.start_node(host, cpu_count, *(head_options if host == 1 else []))


def print_two_learners() -> None:
    with HostCluster() as cluster:
        start_nodes(cluster, 1, 1, 1, has_jobs=True)
        for name in ("apex", "ppo"):
            arguments = [f"cartpole/{name}", "learner.count=2", "actors.count=1", "seed=1"]
            summary, hosts = wait_for_summary(cluster.start_training(name, *arguments, is_job=True))
            print(f"{name}: {summary['status']} in {summary['seconds']:.0f} s, learners on {hosts}")
            assert summary["status"] == "solved"
            assert len(hosts) == 2


def measure_longest_stall(run: TrainingProcess, seconds: float) -> float:
    """Return the longest time without an update, from now until `seconds` and the next update."""
    start_time = last_time = time.monotonic()
    longest_seconds = 0.0
    while last_time < start_time + seconds:
        count = run.read_status()["updates"]
        wait_until(lambda count=count: run.read_status()["updates"] > count, 3 * PARTITION_SECONDS)
        longest_seconds = max(longest_seconds, time.monotonic() - last_time)
        last_time = time.monotonic()
    return longest_seconds


def print_partition_recovery() -> None:
    with HostCluster() as cluster:
        start_nodes(cluster, 0, 3, 3)
        run = cluster.start_training("run", "acrobot/apex", "actors.count=2", *ENDLESS_RUN)
        wait_until(lambda: run.read_status()["updates"] > 500)
        for role in ("actor", "learner"):
            (learner_host,) = list_hosts(run, "learner")
            host = learner_host if role == "learner" else 5 - learner_host
            assert host in list_hosts(run, role)
            with partition_host(host):
                seconds = measure_longest_stall(run, PARTITION_SECONDS)
            seconds = max(seconds, measure_longest_stall(run, 20))
            print(f"{role}'s host partitioned: updates paused for at most {seconds:.0f} s")
            if cluster.nodes[host].poll() is not None:  # Ray ends a node that it has given up.
                cluster.start_node(host, 3)
        version = run.read_status()["updates"]

        def get_new_score() -> float | None:
            lines = read_metric_lines(run.output_directory)
            scores = [
                line["eval_return"] for line in lines if line.get("eval_updates", 0) > version
            ]
            return next((score for score in scores if score >= -100), None)

        print(f"it then evaluated at {wait_until(get_new_score, 240):.0f}")


def measure_update_rate(run: TrainingProcess, seconds: float) -> float:
    count = run.read_status()["updates"]
    time.sleep(seconds)
    return (run.read_status()["updates"] - count) / seconds


def print_update_rates(cluster: HostCluster, delay_milliseconds: int) -> None:
    for name in ("apex", "ppo"):
        arguments = [f"cartpole/{name}", "actors.count=1", "eval.every=1e9", *ENDLESS_RUN]
        run = cluster.start_training(
            f"{name}{delay_milliseconds}", *arguments, "learner.compile_after=null"
        )
        wait_until(lambda run=run: run.read_status()["updates"] > 100)
        rate = measure_update_rate(run, RATE_SECONDS)
        hosts = {role: list_hosts(run, role) for role in ("actor", "learner")}
        print(f"{name} with {delay_milliseconds} ms on each link: {rate:,.0f} updates/s, {hosts}")
        run.process.terminate()
        run.process.wait()


def print_delay_effect() -> None:
    """A round trip between two hosts crosses four links."""
    with HostCluster() as cluster:
        start_nodes(cluster, 0, 1, 1)
        print_update_rates(cluster, 0)
        for host in HOSTS:
            cluster.delay_link(host, LINK_DELAY_MILLISECONDS)
        print_update_rates(cluster, LINK_DELAY_MILLISECONDS)


def print_autoscaling() -> None:
    with HostCluster() as cluster:
        cluster.start_autoscaling_head(worker_cpu_count=2)
        run = cluster.start_training("run", "cartpole/apex", "seed=1")
        wait_until(lambda: run.read_status()["updates"], 180)
        actor = next(c for c in run.read_status()["components"] if c["role"] == "actor")
        raylet = next(p for p in psutil.Process(actor["pid"]).parents() if p.name() == "raylet")
        os.kill(raylet.pid, signal.SIGKILL)
        summary, _ = wait_for_summary(run)
        print(
            f"from no CPUs, with a node lost: {summary['status']}, {summary['restarts']} restarts"
        )


def count_nodes(cluster: HostCluster) -> int:
    """Return the number of Ray nodes that the cluster's head has started, including itself."""
    head = psutil.Process(cluster.nodes[1].pid)
    return sum(
        process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        for process in head.children(recursive=True)
    )


def print_scale_down() -> None:
    with HostCluster() as cluster:
        cluster.start_autoscaling_head(worker_cpu_count=2)
        run = cluster.start_training("run", "cartpole/apex", "actors.count=3", *ENDLESS_RUN)
        wait_until(lambda: run.read_status()["updates"], 180)
        node_count = count_nodes(cluster)
        start_time = time.monotonic()
        change_settings(run.output_directory, {"actors.count": 1})
        wait_until(lambda: count_nodes(cluster) < node_count, 120)
        seconds = time.monotonic() - start_time
        rate = measure_update_rate(run, 5)
        print(f"from 3 actors to 1: one of {node_count} nodes was removed in {seconds:.0f} s")
        print(f"training continues at {rate:.0f} updates/s")


def print_gpu_demand() -> None:
    """The learner is placed on the new node, and then fails because its GPU is not real."""
    with HostCluster() as cluster:
        cluster.start_autoscaling_head(worker_cpu_count=2)
        run = cluster.start_training("run", "cartpole/apex", "learner.device=cuda")
        run.process.wait(180)
        print(f"nodes added: {count_nodes(cluster) - 1}\n{run.log_path.read_text()}")


def print_outage_effect() -> None:
    """Moto's server runs on host 3, which is partitioned."""
    with HostCluster() as cluster:
        cluster.variables |= {
            "AWS_ENDPOINT_URL": "http://10.77.0.3:5000",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "TMPDIR": str(cluster.directory),
        }
        server_log = cluster.directory / "s3.log"
        cluster.start_process(3, server_log, sys.executable, "-m", "moto.server", "-H", "10.77.0.3")
        wait_until(lambda: "Running on" in server_log.read_text())
        code = "import fsspec; fsspec.filesystem('s3').mkdir('runs')"
        cluster.start_process(1, cluster.directory / "mkdir.log", sys.executable, "-c", code).wait()
        command = [*QFLEET_COMMAND, "train", "cartpole/apex", "runner=local", *ENDLESS_RUN]
        command += ["checkpoint.seconds=10", "learner.compile_after=null", "eval.every=1e9"]
        command += ["--out=s3://runs/run"]
        log_path = cluster.directory / "run.log"
        train_seconds = 2 * OUTAGE_SECONDS - 50
        process = cluster.start_process(1, log_path, *command, f"stop.seconds={train_seconds}")
        (status_path,) = wait_until(lambda: [*cluster.directory.glob("qfleet-*/status.json")])
        run = TrainingProcess(status_path.parent, process, log_path)
        rate = measure_update_rate(run, 2 * RATE_SECONDS)
        with partition_host(3):
            outage_rate = measure_update_rate(run, OUTAGE_SECONDS)
        print(f"updates/s: {rate:,.0f} before the outage, and {outage_rate:,.0f} during it")
        wait_until(lambda: run.read_status()["seconds"] > train_seconds - 2)
        with partition_host(3):
            time.sleep(OUTAGE_SECONDS)
            summary = run.read_summary()
        assert process.wait(OUTAGE_SECONDS) == 0, log_path.read_text()
        resume = cluster.start_process(2, log_path, *command, f"stop.seconds={train_seconds + 10}")
        assert resume.wait(OUTAGE_SECONDS) == 0, log_path.read_text()
        is_whole = f"resuming from step {summary['env_steps']:,}" in log_path.read_text()
        print(f"another host resumed from the last step, {summary['env_steps']:,}: {is_whole}")


def print_slow_scaling() -> None:
    with HostCluster() as cluster:
        start_nodes(cluster, 2, 2, 2)
        for actor_count, env_count in ((1, 16), (4, 64)):
            instance_count = actor_count * env_count
            run = cluster.start_training(
                f"run{instance_count}",
                *(
                    "apex",
                    "env.id=tests.support.pool_envs:SlowCartPole",
                    "seed=1",
                    "eval.every=1e9",
                ),
                f"env.kwargs.seconds={SLOW_STEP_SECONDS}",
                *(f"actors.count={actor_count}", f"actors.envs={env_count}", "steps=200000"),
            )

            def has_reached_target(run: TrainingProcess = run) -> bool:
                return (run.read_status().get("train_return") or 0) >= SLOW_TARGET_RETURN

            wait_until(has_reached_target, SLOW_TIMEOUT_SECONDS)
            status = run.read_status()
            hosts = list_hosts(run, "actor")
            run.process.terminate()
            run.process.wait()
            lines = read_metric_lines(run.output_directory)
            rate = fit_step_rate(lines, 3, status["seconds"])
            print(
                f"{instance_count} instances on {len(hosts)} hosts: {rate:,.0f} steps/s, "
                f"{rate * SLOW_STEP_SECONDS / instance_count:.0%} of linear, a policy lag of "
                f"{fmean(line.get('policy_lag', 0) for line in lines):.0f} updates, a return of "
                f"{SLOW_TARGET_RETURN} after {status['env_steps']:,} steps and "
                f"{status['seconds']:.0f} s"
            )


GROUPS = [
    Group("learners", 720, print_two_learners),
    Group("partitions", 900, print_partition_recovery),
    Group("delay", 400, print_delay_effect),
    Group("autoscaler", 600, print_autoscaling),
    Group("scale-down", 400, print_scale_down),
    Group("gpu-demand", 300, print_gpu_demand),
    Group("outage", 600, print_outage_effect),
    Group("slow", 2 * SLOW_TIMEOUT_SECONDS + 120, print_slow_scaling),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__)
