"""A cluster as an operator runs it: with Ray's own commands, Redis and Prometheus."""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from qfleet.control.channel import open_channel
from qfleet.runners.ray.connection import prepare_private_environment
from qfleet.storage.run_directory import get_run_directory
from tests.support.processes import wait_until
from tests.support.runs import ROOT, read_json
from tests.support.servers import REDIS_PASSWORD, find_free_port, run_redis_server, run_server

DEPLOY_DIRECTORY = ROOT / "deploy"
BIN_DIRECTORY = Path(sys.executable).parent

pytestmark = pytest.mark.ray


@pytest.fixture
def variables():
    """The environment of a Ray that stays on loopback. `tmp_path` is too long for its sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home_directory:
        yield {
            **os.environ,
            **prepare_private_environment(Path(home_directory)),
            "RAY_TMPDIR": home_directory,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "QFLEET_REDIS_PASSWORD": REDIS_PASSWORD,
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
        }


def test_ray_runner_as_nodes_join_and_fail_places_each_role(tmp_path, variables):
    command = [sys.executable, "-m", "tests.support.cluster_scenario"]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    observed = json.loads(re.search(r"^\{.*", result.stdout, re.MULTILINE)[0])
    assert observed["initial"] == {"learner on gpu": 2, "shard on gpu": 2, "actor on cpu": 1}
    assert observed["after_growth"] == observed["initial"] | {"actor on late": 1}
    assert observed["after_failure"] == {
        "actor on cpu": 1,
        "actor on late": 1,
        "learner on spare": 2,
        "shard on spare": 2,
    }
    assert observed["free_gpus"] == 0
    assert observed["learner_gpus"] == ["0", "1"]
    assert observed["actor_hides_gpus"] == [1]
    assert re.search(r"asks for 8 CPUs .* shards 1 .* 3 of 3 CPUs", observed["cpu_error"])
    assert re.search(r"asks for .* 4 GPUs .* 2 of 2 GPUs", observed["gpu_error"])


def list_deployed_queries():
    """Return the dashboard's queries, and the left side of each alert's comparison."""
    panels = read_json(DEPLOY_DIRECTORY / "grafana/qfleet.json")["panels"]
    alerts = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())
    panel_queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    rules = alerts["groups"][0]["rules"]
    return panel_queries + [re.sub(r" (>|==) \d+$", "", rule["expr"]) for rule in rules]


@contextmanager
def run_prometheus(directory, scrape_target):
    """Run Prometheus with the deployed config. Yields a function that returns a query's result."""
    config = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(DEPLOY_DIRECTORY / "prometheus/alerts.yml")]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [scrape_target]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = find_free_port()
    command = [
        "prometheus",
        f"--web.listen-address=127.0.0.1:{port}",
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/db",
    ]

    def run_query(query):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.urlopen(url) as response:
            return json.load(response)["data"]["result"]

    with run_server(port, *command, stderr=subprocess.DEVNULL):
        yield run_query


@contextmanager
def run_ray_head(variables):
    """Run `ray start --head`. Yields a function that runs `ray job` against it."""
    jobs_port = find_free_port()
    head_command = [BIN_DIRECTORY / "ray", "start", "--head", "--block", "--num-cpus=2"]
    head_command += [f"--port={find_free_port()}", f"--dashboard-port={jobs_port}"]
    head_command += ["--object-store-memory=200000000"]
    # The agent that starts jobs has a fixed default port, which another test's Ray may hold.
    head_command += [f"--dashboard-agent-listen-port={find_free_port()}"]

    def run_job_command(subcommand, *arguments):
        address = f"--address=http://127.0.0.1:{jobs_port}"
        command = [BIN_DIRECTORY / "ray", "job", subcommand, address, *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)

    with run_server(jobs_port, *head_command, env=variables):
        yield run_job_command


@pytest.mark.needs("redis-server", "prometheus")
def test_submitted_job_on_cluster_is_monitored_stopped_resumed_and_solved(tmp_path, variables):
    project_directory = tmp_path / "project"
    project_directory.mkdir()
    (project_directory / "my_world.py").write_text(
        "from qfleet_actors.envs.catch import Catch as World\n"
    )
    (project_directory / "my.yaml").write_text(
        "extends: apex\nenv: {id: 'my_world:World'}\nsteps: 1e9\n"
    )
    output_directory = tmp_path / "run"
    redis_port = find_free_port()
    metrics_port = find_free_port()
    scrape_target = f"127.0.0.1:{metrics_port}"
    qfleet_job = [f"--working-dir={project_directory}", "--", "qfleet"]

    with (
        run_redis_server(redis_port) as redis_url,
        run_ray_head(variables) as run_job_command,
        run_prometheus(tmp_path, scrape_target) as run_query,
    ):
        train_job = [*qfleet_job, "train", "my.yaml", f"--out={output_directory}"]
        train_job += [f"redis.url={redis_url}", f"metrics.port={metrics_port}"]
        submission = ["submit", "--no-wait", "--submission-id=a", *train_job]
        wait_until(lambda: run_job_command(*submission).returncode == 0)
        status_path = output_directory / "status.json"
        wait_until(lambda: read_json(status_path).get("eval_return") is not None)
        for template in list_deployed_queries():
            query = template.replace("$run", scrape_target)
            if "gpu" in query:
                assert run_query(query) == []
            else:
                wait_until(lambda query=query: run_query(query), 30)

        assert run_job_command("stop", "a").returncode == 0
        directory = get_run_directory(output_directory)
        stopped_steps = directory.checkpoints.load_latest_checkpoint().counters.env_steps
        result = run_job_command("submit", *train_job, "stop.return=1")
        assert result.returncode == 0, result.stdout
        assert f"resuming from step {stopped_steps:,}" in result.stdout
        assert "solved: return 1" in result.stdout
        assert REDIS_PASSWORD not in result.stdout

        sweep_job = [*qfleet_job, "sweep", "my.yaml", "steps=2000", f"--out={tmp_path}/all"]
        sweep_job += ["--grid=algorithm.n_step=[1, 2]", "--seeds=1"]
        result = run_job_command("submit", *sweep_job)
        assert result.stdout.count(": done") == 2, result.stdout
        assert (tmp_path / "all/report.html").exists()

        run_id = directory.get_or_create_run_id()
        channel = open_channel(f"redis://:{REDIS_PASSWORD}@127.0.0.1:{redis_port}/0#{run_id}")
        assert channel.read_status()["status"] == "solved"
