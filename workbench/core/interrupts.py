"""Putting Ctrl-C off until a moment at which nothing is lost."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workbench.core import launch
from workbench.core.workers import votes


@contextmanager
def held_interrupts() -> Iterator[list[bool]]:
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
def stopping_together() -> Iterator[Callable[[], None]]:
    """Ctrl-C at any worker interrupts all, when they next call the function. A lone process is interrupted at once."""
    if launch.count() == 1:
        yield lambda: None
        return
    with held_interrupts() as pressed:

        def check() -> None:
            if votes(bool(pressed)):
                raise KeyboardInterrupt

        yield check
        check()
        pressed.clear()
