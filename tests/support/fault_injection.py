"""Kills processes of real runs by their ids, and asserts that the runs recover."""

import os
import signal
import time

from qfleet.config.loader import load_config
from qfleet.storage.run_directory import get_run_directory
from tests.support.processes import start_training, wait_until

# For training to continue after a kill, and for every process to end after a run.
RECOVERY_TIMEOUT_SECONDS = 30
ENDLESS_RUN = ("stop.return=null", "steps=1e9")


def kill_random_workers(output_directory, preset, kill_count, rng):
    """Kill workers of a run on Ray, which must still reach the preset's `stop.return`.

    Returns:
        For each kill, the seconds until the worker was replaced and training had continued.
    """
    target_return = load_config(preset).stop.return_
    recovery_seconds = []
    with start_training(output_directory, preset, *ENDLESS_RUN, "checkpoint.seconds=2") as run:
        wait_until(lambda: run.read_status()["updates"])
        component_count = len(run.read_status()["components"])
        for index in range(kill_count):
            time.sleep(rng.uniform(0, 0.5))
            run.record_descendants()
            os.kill(rng.choice(run.read_status()["components"])["pid"], signal.SIGKILL)
            recovery_seconds.append(wait_for_recovery(run, index + 1, component_count))
        version_after_kills = run.read_status()["updates"]
        wait_until(lambda: has_reached_return(run, target_return, version_after_kills), 180)
        run.record_descendants()
        run.process.terminate()
        assert run.process.wait(RECOVERY_TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        assert run.read_summary()["restarts"] == kill_count
    wait_until(lambda: not run.list_surviving_processes(), RECOVERY_TIMEOUT_SECONDS)
    return recovery_seconds


def wait_for_recovery(
    run, restart_count, component_count, timeout_seconds=RECOVERY_TIMEOUT_SECONDS
):
    """Wait until every component is back and the counters have moved. Return the seconds."""

    def get_recovered_status():
        status = run.read_status()
        has_all_components = len(status["components"]) == component_count
        return status["restarts"] == restart_count and has_all_components and status

    def has_progressed():
        status = run.read_status()
        return all(status[key] > recovered[key] + 1 for key in ("updates", "env_steps"))

    start_time = time.monotonic()
    recovered = wait_until(get_recovered_status, timeout_seconds)
    wait_until(has_progressed, timeout_seconds - (time.monotonic() - start_time))
    return time.monotonic() - start_time


def has_reached_return(run, target_return, after_version):
    run.read_status()  # It raises if the run has failed.
    best = get_run_directory(run.output_directory).checkpoints.load_best_weights()
    is_new = best and best.weights.version > after_version
    return bool(is_new and best.score and best.score.mean >= target_return)


def kill_driver_repeatedly(output_directory, kill_count, rng, ray_period=10):
    """Kill a driver that saves constantly. Each restart must resume from the newest checkpoint.

    Every `ray_period`-th run is on Ray. Returns how many kills interrupted the writing of a file.
    """
    arguments = ["cartpole/apex", *ENDLESS_RUN, "checkpoint.seconds=0.001", "replay.ratio=1"]
    arguments += ["network.hidden=[512,256]", "algorithm.batch_size=32"]
    saved_steps = 0
    interrupted_write_count = 0

    def has_new_checkpoint():
        return run.read_status() and get_newest_checkpoint_step(output_directory) > saved_steps

    for number in range(1, kill_count + 1):
        runner = "local" if number % ray_period else "ray"
        with start_training(output_directory, *arguments, f"runner={runner}") as run:
            wait_until(has_new_checkpoint)
            time.sleep(rng.uniform(0, 0.2))
            run.record_descendants()
            if rng.random() < 0.5:
                deadline = time.monotonic() + 1
                while time.monotonic() < deadline and not has_partial_file(output_directory):
                    pass
        wait_until(lambda: not run.list_surviving_processes(), RECOVERY_TIMEOUT_SECONDS)
        interrupted_write_count += has_partial_file(output_directory)
        log = run.log_path.read_text()
        assert "warning" not in log, log
        assert not saved_steps or f"resuming from step {saved_steps:,}" in log, log
        checkpoint = get_run_directory(output_directory).checkpoints.load_latest_checkpoint()
        saved_steps = checkpoint.counters.env_steps
        assert saved_steps == get_newest_checkpoint_step(output_directory)
    return interrupted_write_count


def get_newest_checkpoint_step(output_directory):
    paths = output_directory.glob("checkpoints/[0-9]*.npz")
    return max((int(path.stem) for path in paths), default=0)


def has_partial_file(output_directory):
    return any(output_directory.glob("*/.*.partial"))
