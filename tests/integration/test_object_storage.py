"""Runs whose directory is an fsspec URL."""

import gc
import itertools
import json
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

import qfleet
from qfleet.control.channel import open_channel
from qfleet.report.run_data import read_runs
from qfleet.storage import object_store
from qfleet.storage.run_directory import open_run_directory
from tests.support.envs import ScriptedEnv
from tests.support.processes import wait_until
from tests.support.runs import run_training
from tests.support.servers import find_free_port


def read_remote_lines(url):
    return [json.loads(line) for line in open_run_directory(url).metrics_log.read_lines()]


class S3Server:
    """Moto's server on loopback, with one bucket. Its objects outlast `stop`."""

    def __init__(self, bucket):
        self.url = f"s3://{bucket}"
        self.port = find_free_port()
        self.start()

    def start(self):
        from moto.server import ThreadedMotoServer

        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def stop(self):
        self.server.stop()
        self.server._server.server_close()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    import s3fs

    server = S3Server(f"bucket-{uuid.uuid4().hex}")
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "HOME": str(tmp_path),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(object_store, "RETRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    fsspec.filesystem("s3").mkdir(server.url)
    yield server
    server.stop()


def create_env_that_stops_store(s3):
    """Return a factory whose instances stop the server at their 1,500th step in all."""
    step_counter = itertools.count()

    class StoppingEnv(ScriptedEnv):
        def step(self, action):
            if next(step_counter) == 1500:
                s3.stop()
            return super().step(action)

    return StoppingEnv


def test_train_through_outage_of_s3_loses_nothing_and_readers_fetch_little(s3, caplog):
    url = f"{s3.url}/sweep/run"
    fsspec.filesystem("s3").call_s3("put_object", Bucket=s3.url[5:], Key="sweep/run/")
    env = create_env_that_stops_store(s3)

    def restart_after_last_save():
        local_copy = wait_until(lambda: re.search(r"the run is in (\S+)", caplog.text))[1]
        wait_until(Path(local_copy, "summary.json").exists)
        s3.start()
        return Path(local_copy)

    with ThreadPoolExecutor(1) as executor:
        restart = executor.submit(restart_after_last_save)
        run = run_training(url, env, steps=4000, checkpoint__seconds=1e-6, checkpoint__keep=2)

    directory = open_run_directory(url)
    assert directory.read_status()["status"] == "finished"
    assert sorted(p.name for p in directory.backend.path.iterdir()) == [
        "run.json",
        "status.json",
        "summary.json",
    ]
    assert directory.checkpoints.load_latest_checkpoint().counters.updates == run.updates
    assert len(directory.backend.list_files("checkpoints/*")) == 2
    assert read_remote_lines(url)[-1]["env_steps"] == run.env_steps
    assert [stored.name for stored in read_runs([f"{s3.url}/sweep"])] == ["run"]
    gc.collect()
    assert not restart.result().exists()


def test_train_with_lasting_outage_of_s3_keeps_and_names_local_copy(s3, monkeypatch):
    monkeypatch.setattr(object_store, "OUTAGE_TIMEOUT_SECONDS", 1)
    with pytest.raises(qfleet.RunError, match=f"uploaded to {s3.url}/run for 1 seconds") as raised:
        run_training(f"{s3.url}/run", create_env_that_stops_store(s3), steps=3000)
    s3.start()
    local_copy = re.search(r"files are in (\S+):", str(raised.value))[1]
    del raised
    gc.collect()
    assert qfleet.load_policy(local_copy).version > 0
    shutil.rmtree(local_copy)


def test_load_policy_without_credentials_names_the_url(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    type(fsspec.filesystem("s3")).clear_instance_cache()
    with pytest.raises(qfleet.UsageError, match=f"^there are no credentials for {s3.url}/run"):
        qfleet.load_policy(f"{s3.url}/run")


def test_train_in_object_storage_resumes_with_replay_and_loads(tmp_path):
    bucket_url = f"memory://{tmp_path.name}"
    url = f"{bucket_url}/run"
    first = run_training(url, steps=2000, checkpoint__seconds=1e-6, checkpoint__keep=2)
    first_lines = read_remote_lines(url)

    second = run_training(url, steps=4000, checkpoint__keep=2)

    assert second.path == url
    assert second.updates > first.updates
    assert len(fsspec.filesystem("memory").glob(f"{url}/checkpoints/*")) == 2
    lines = read_remote_lines(url)
    assert lines[len(first_lines)]["replay_rows"] >= first_lines[-1]["replay_rows"]
    assert lines[-1]["env_steps"] == second.env_steps
    assert open_channel(url).read_status()["status"] == "finished"
    assert qfleet.load_policy(second).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(qfleet.UsageError, match="no qfleet run"):
        run_training(bucket_url)
