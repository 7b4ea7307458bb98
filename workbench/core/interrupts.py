"""Putting Ctrl-C off until a moment at which nothing is lost."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workbench.core.workers import count_true
from workbench.support import launch


@contextmanager
def deferred_interrupts() -> Iterator[list[bool]]:
    """Ctrl-C adds to the list, and takes effect at the end of the block unless the list is emptied."""
    pressed: list[bool] = []
    if threading.current_thread() is not threading.main_thread():  # only the main thread is ever interrupted
        yield pressed
        return
    previous = signal.signal(signal.SIGINT, lambda *details: pressed.append(True))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def synchronised_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl-C at any worker interrupts all, when they next call the function. A lone process is interrupted at once."""
    if launch.world_size() == 1:
        yield lambda: None
        return
    with deferred_interrupts() as pressed:

        def check() -> None:
            if count_true(bool(pressed)):
                raise KeyboardInterrupt

        yield check
        check()
        pressed.clear()
