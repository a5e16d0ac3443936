"""A user's program around `qfleet.train`, which prints what another thread sees change, as JSON.

Usage: python -m tests.support.calling_program RUNNER DIRECTORY
"""

import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import torch

import qfleet


def call_in_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def capture_state():
    return {
        "environment": dict(os.environ),
        "sys.path": list(sys.path),
        "sys.argv": list(sys.argv),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "working directory": Path.cwd(),
        "log handlers": (list(logging.root.handlers), logging.root.level),
        "random": random.getstate(),
        "torch random": torch.get_rng_state().tolist(),
        "torch threads": call_in_new_thread(torch.get_num_threads),
        "signal handlers": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)],
    }


def list_changes(before):
    return [name for name, value in capture_state().items() if value != before[name]]


def start_sleeping_process():
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(["sleep", "300"], **options).pid


def run_program(runner, directory):
    torch.set_num_threads(3)
    np.random.seed(5)
    before = capture_state()
    has_ended = threading.Event()
    changes_during = set()
    draws = []
    own_pids = [start_sleeping_process()]

    def observe_training():
        while not has_ended.wait(0.002):
            changes_during.update(list_changes(before))
            draws.append(np.random.random())
            if len(own_pids) == 1 and (directory / "run" / "run.json").exists():
                own_pids.append(call_in_new_thread(start_sleeping_process))

    observer = threading.Thread(target=observe_training)
    observer.start()
    overrides = {
        "env.id": "tests.support.edge_envs:SubprocessEnv",
        "env.kwargs.pid_file": str(directory / "pids"),
        "actors.envs": 2,
        "steps": 2000,
        "runner": runner,
    }
    run = qfleet.train("apex", overrides, directory / "run", quiet=True)
    has_ended.set()
    observer.join()
    env_pids = list(map(int, (directory / "pids").read_text().split()))
    child_pids = {child.pid for child in psutil.Process().children(recursive=True)}
    result = {
        "status": run.status,
        "during": sorted(changes_during),
        "after": list_changes(before),
        "has_own_draws": draws == np.random.RandomState(5).random(len(draws)).tolist(),
        "own_pids": own_pids,
        "env_pids": env_pids,
        "other_children": sorted(child_pids - {*own_pids, *env_pids}),
        "has_imported_ray": "ray" in sys.modules,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run_program(sys.argv[1], Path(sys.argv[2]))
