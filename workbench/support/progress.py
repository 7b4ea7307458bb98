"""Progress on standard error, for work that lasts. TQDM_DISABLE=1 in the environment hides it."""

import os
import sys

from tqdm import tqdm

from workbench.support import launch

_SILENT = launch.rank() > 0  # of a launcher's processes, only the first speaks


def progress(label: str | None, total: int, unit: str = "case") -> tqdm:
    """A bar that appears once the work has lasted a while. With no label, it never appears."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if is_watched:
        delay, interval = 2, 0.2
    else:  # a log gets a line now and then
        delay, interval = 30, 30.0
    bar = tqdm(desc=label, total=total, unit=unit, delay=delay, mininterval=interval, leave=False)
    if label is None or _SILENT:
        bar.disable = True
    return bar


def say(message: str) -> None:
    """Print a line of progress."""
    if not _SILENT and not os.environ.get("TQDM_DISABLE"):
        tqdm.write(message, file=sys.stderr)
