"""Stop signals, and the watchdog that ends a process which has stopped making progress."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_idle_ticks = 0


@contextmanager
def catch_stop_signals() -> Iterator[list[int]]:
    """A list that fills with the stop signals received. Saving from inside a handler can deadlock, so the loop does it.

    A second signal does not abort: one Ctrl-C arrives twice under a launcher.
    """
    received: list[int] = []
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if received else handler)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Processes forked in here are born with SIGTERM held back."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(worker_id: int) -> None:
    """Let a loader worker outlive a signal to the whole job, so that its rank can save. Its parent can still end it."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform != "linux":  # no sigwaitinfo, so the sender cannot be told
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        return

    def obey_parent() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait({signal.SIGTERM}, 0.5)
            if sent is not None and sent.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_parent, daemon=True).start()


def heartbeat() -> None:
    """Tell the watchdog that work is being done."""
    global _idle_ticks
    _idle_ticks = 0


@contextmanager
def watchdog(seconds: float, rank: int) -> Iterator[None]:
    """End the process, showing where it is stuck, after `seconds` without a heartbeat."""
    done = threading.Event()

    def watch() -> None:
        global _idle_ticks
        while not done.wait(seconds / 20):  # ticks, not the clock: a suspended laptop has not hung
            _idle_ticks += 1
            if _idle_ticks > 20:
                message = f"error: rank {rank} made no progress for {seconds:g} s (--timeout_minutes). It is here:"
                print(message, file=sys.stderr, flush=True)
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                time.sleep(min(1.0, seconds / 5))  # lets the other ranks say where they are
                os._exit(1)

    heartbeat()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
