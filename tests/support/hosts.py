"""Ray on separate hosts that share a disk and reach only each other, such as network namespaces.

Host N has the address 10.77.0.N and the outer interface vethN on bridge0, and
`on-host N COMMAND...` runs a command there. Host 1 is the head.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qfleet.runners.ray.connection import prepare_private_environment
from tests.support.processes import TrainingProcess, wait_until
from tests.support.runs import QFLEET_COMMAND

HEAD_ADDRESS = "10.77.0.1:6379"
JOBS_ADDRESS = "http://10.77.0.1:8265"
BIN_DIRECTORY = Path(sys.executable).parent
FAKE_HEAD_NODE_ID = "f" * 51 + "0" * 5  # Ray's fake node provider expects it.


class HostCluster(ExitStack):
    """Starts Ray nodes and runs. All end with this context.

    Attributes:
        directory: A temporary directory, with a path that is short enough for Ray's sockets.
        variables: The environment of every command.
        nodes: The `ray start` process of each host.
    """

    def __init__(self):
        super().__init__()
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        self.variables = os.environ | prepare_private_environment(self.directory)
        self.variables |= {
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self.directory),
        }
        self.nodes = {}
        self._link_processes = []
        self.callback(self._restore_links)

    def start_process(self, host, log_path, *command, **variables):
        with log_path.open("w") as log:
            process = subprocess.Popen(
                ["on-host", str(host), *map(str, command)],
                env=self.variables | variables,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait, 60)
        self.callback(process.terminate)
        return process

    def start_node(self, host, cpu_count, *options, **variables):
        command = ["ray", "start", "--block", f"--node-ip-address=10.77.0.{host}", *options]
        command += [f"--num-cpus={cpu_count}", "--object-store-memory=200000000"]
        command += ["--head"] if host == 1 else [f"--address={HEAD_ADDRESS}"]
        log_path = self.directory / f"host{host}.log"
        process = self.nodes[host] = self.start_process(host, log_path, *command, **variables)
        wait_until(lambda: "will now block" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()

    def start_autoscaling_head(self, worker_cpu_count):
        """Start a head without CPUs, whose fake node provider adds workers on the same host.

        One type of worker declares a GPU, which it does not have.
        """
        worker_resources = {"CPU": worker_cpu_count, "object_store_memory": 200_000_000}
        config = {
            "cluster_name": "hosts",
            "max_workers": 2,
            "provider": {
                "type": "fake_multinode",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
                "head_node_id": FAKE_HEAD_NODE_ID,
            },
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker_resources, "node_config": {}, "max_workers": 2},
                "gpu": {
                    "resources": worker_resources | {"GPU": 1},
                    "node_config": {},
                    "max_workers": 1,
                },
            },
            "head_node_type": "ray.head.default",
            "idle_timeout_minutes": 0.2,
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "file_mounts_sync_continuously": False,
            "upscaling_speed": 1.0,
            "docker": {},
        }
        for name in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        ):
            config[f"{name}_commands"] = []
        config_path = self.directory / "autoscaler.yaml"
        config_path.write_text(json.dumps(config))
        self.start_node(
            1,
            0,
            f"--autoscaling-config={config_path}",
            "--include-dashboard=false",
            RAY_FAKE_CLUSTER="1",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        )

    def delay_link(self, host, milliseconds):
        """Delay both directions of a host's link. It needs vde-switch and vde-wirefilter."""
        inner_tap, outer_tap, bridge = (f"{name}{host}" for name in ("inner", "outer", "delay"))
        for arguments in (
            f"link add {bridge} up type bridge",
            f"tuntap add {inner_tap} mode tap",
            f"tuntap add {outer_tap} mode tap",
            f"link set {inner_tap} master {bridge} up",
            f"link set {outer_tap} master bridge0 up",
        ):
            subprocess.run(["ip", *arguments.split()], check=True)
        hub_path = self.directory / f"hub{host}"
        for command in (
            ["vde_switch", "--hub", "--tap", inner_tap, "--sock", hub_path],
            ["wirefilter", "-v", f"{hub_path}:tap://{outer_tap}", "-d", str(milliseconds)],
        ):
            # Both programs exit when their input closes.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            self._link_processes.append((host, process))
            wait_until((hub_path / "ctl").exists)
        subprocess.run(["ip", "link", "set", f"veth{host}", "master", bridge], check=True)

    def start_training(self, name, *arguments, is_job=False):
        """Run `qfleet train` on the head, or submit it as a job from host 2."""
        output_directory = self.directory / name
        command = [*QFLEET_COMMAND, "train", *arguments, f"--out={output_directory}"]
        if is_job:
            command = ["ray", "job", "submit", "--", *command]
        log_path = self.directory / f"{name}.log"
        process = self.start_process(1 + is_job, log_path, *command, RAY_ADDRESS=JOBS_ADDRESS)
        return TrainingProcess(output_directory, process, log_path)

    def _restore_links(self):
        for host, process in self._link_processes:
            subprocess.run(["ip", "link", "set", f"veth{host}", "master", "bridge0"], check=True)
            process.kill()
            process.communicate()


def list_hosts(run, role):
    """Return the numbers of the hosts on which a run's processes of `role` are now."""
    components = run.read_status()["components"]
    return {int(entry["node"][len("host")]) for entry in components if entry["role"] == role}


def wait_for_summary(run, timeout_seconds=300):
    """Return the summary of `run` once it has ended, and the hosts that its learners were on."""
    learner_hosts = set()

    def has_ended():
        learner_hosts.update(list_hosts(run, "learner"))
        return run.process.poll() == 0

    wait_until(has_ended, timeout_seconds)
    return run.read_summary(), learner_hosts


@contextmanager
def partition_host(host):
    subprocess.run(["ip", "link", "set", f"veth{host}", "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"veth{host}", "up"], check=True)
