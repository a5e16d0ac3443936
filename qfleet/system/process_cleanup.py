"""Kills the processes that environments started, however this process ends."""

import ctypes
import functools
import os
import secrets
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from qfleet.system.process_setup import is_process_claimed

_PR_SET_PDEATHSIG = 1  # From prctl.h.
# A signal that nothing sends. A thread's signal mask passes to the threads and processes that it
# starts, so blocking this one marks them and nothing else.
MARKER_SIGNAL = signal.SIGRTMIN + 19
SCAN_INTERVAL_SECONDS = 0.5
# These serve the whole process, whichever thread started them.
_SHARED_SERVERS = ("multiprocessing.forkserver", "multiprocessing.resource_tracker")

# Reads lines of `pid:start time` until its standard input closes. Then it kills those processes,
# and every process that has the variable $0.
_REAPER_SCRIPT = """
trap '' HUP INT TERM
exec 3<&0
{
    targets=$(cat <&3)
    sleep 1
    for target in $targets; do
        pid=${target%:*}
        [ "$pid:$(sed 's/.*) //' /proc/$pid/stat | cut -d' ' -f20)" = $target ] && kill -9 $pid
    done
    kill -9 $(grep -lsz "^$0=" /proc/[0-9]*/environ | cut -d/ -f3)
} &
"""


class _Reaper(NamedTuple):
    marker_variable: str
    write_descriptor: int


@contextmanager
def kill_children_on_exit() -> Iterator[None]:
    """Ensure that processes that this thread starts in this context do not outlive this process.

    In a claimed process, that holds for all threads, and for processes that detach themselves.
    """
    with _mark_environment() if is_process_claimed() else _track_children_of_thread():
        yield


@contextmanager
def _mark_environment() -> Iterator[None]:
    marker_variable = _start_reaper().marker_variable
    os.environ[marker_variable] = "1"
    try:
        yield
    finally:
        os.environ.pop(marker_variable, None)


@contextmanager
def _track_children_of_thread() -> Iterator[None]:
    is_closed = threading.Event()
    known_targets = set(_list_marked_descendants())

    def report_new_targets() -> None:
        is_last_scan = False
        while not is_last_scan:
            is_last_scan = is_closed.wait(SCAN_INTERVAL_SECONDS)
            for target in set(_list_marked_descendants()) - known_targets:
                known_targets.add(target)
                os.write(_start_reaper().write_descriptor, f"{target}\n".encode())

    scanner = threading.Thread(target=report_new_targets, daemon=True)
    scanner.start()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [MARKER_SIGNAL])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        is_closed.set()
        scanner.join()


def _list_marked_descendants() -> Iterator[str]:
    """Yield `pid:start time` of each marked child of this process, and of their descendants."""
    for child in psutil.Process().children():
        with suppress(psutil.Error, OSError):  # It has ended.
            status = Path(f"/proc/{child.pid}/status").read_text()
            blocked_signals = int(status.partition("SigBlk:")[2].split()[0], 16)
            # All signals are blocked for an instant in any process that is being started.
            is_marked = blocked_signals >> (MARKER_SIGNAL - 1) & 0b11 == 0b01
            command = " ".join(child.cmdline())
            if is_marked and not any(server in command for server in _SHARED_SERVERS):
                for process in [child, *child.children(recursive=True)]:
                    fields = (
                        Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
                    )
                    yield f"{process.pid}:{fields[19]}"


@functools.cache
def _start_reaper() -> _Reaper:
    """Start the process that outlives this one, and then kills its targets."""
    marker_variable = f"QFLEET_CHILD_{secrets.token_hex(8)}"
    main_thread_id = threading.main_thread().ident
    read_descriptor, write_descriptor = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _REAPER_SCRIPT, marker_variable],
        stdin=read_descriptor,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,
    )
    os.close(read_descriptor)
    open_descriptors = [write_descriptor]

    def configure_forked_child() -> None:
        while open_descriptors:
            os.close(open_descriptors.pop())
        # /proc does not show the variable for a fork, so ask the kernel to kill it instead. That
        # happens when the forking thread ends, so it is safe only for the main thread.
        if marker_variable in os.environ and threading.get_ident() == main_thread_id:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    os.register_at_fork(after_in_child=configure_forked_child)
    return _Reaper(marker_variable, write_descriptor)
