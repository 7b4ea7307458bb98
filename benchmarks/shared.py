"""What the benchmarks have in common: results that survive an interruption, peak memory, and how to read BLiMP."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.cases.text import read_text
from workbench.support.storage import atomic_write

BLIMP_COLUMNS = {"prompt": "one_prefix_prefix", "correct": "one_prefix_word_good", "wrong": "one_prefix_word_bad"}
ZEROING = {"retrain": False, "text": read_text(None)}  # for a diagnosis that only zeroes, guarded by the starter corpus


def remembered(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result saved at `path`, measured first if it is not there. Delete the file to measure again."""
    if not path.exists():
        result = measure()
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(result, indent=1))
    stored: dict[str, Any] = json.loads(path.read_text())
    return stored


def peak_megabytes(script: str, *args: object) -> float:
    """Of a fresh process, on Linux. getrusage will not do: a child starts with its parent's peak."""
    status = subprocess.check_output(
        [sys.executable, "-c", f"{script}\nprint(open('/proc/self/status').read())", *map(str, args)], text=True
    )
    return int(status.split("VmHWM:")[1].split()[0]) / 1024
