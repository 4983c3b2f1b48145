"""Watches processes that a test did not start itself."""

import time

import psutil


def _has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_all_end(processes):
    """An orphan that has ended may stay a zombie, since not every container reaps them."""
    due = time.monotonic() + 60
    while left := [process for process in processes if not _has_ended(process)]:
        assert time.monotonic() < due, left
        time.sleep(0.01)
