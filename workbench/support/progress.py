"""Progress on standard error, for work that lasts. TQDM_DISABLE=1 in the environment hides it."""

import os
import sys

from tqdm import tqdm

from workbench.support import launch


def progress(label: str, total: int, unit: str = "case") -> tqdm:
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    pause = 2 if live else 30  # a log gets a line now and then
    bar = tqdm(desc=label, total=total, unit=unit, delay=pause, mininterval=0.2 if live else pause, leave=False)
    bar.disable |= not launch.is_main()
    return bar


def say(message: str) -> None:
    if launch.is_main() and not os.environ.get("TQDM_DISABLE"):
        tqdm.write(message, file=sys.stderr)
