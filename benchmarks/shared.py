"""What the benchmarks have in common: results that survive an interruption, and how to read BLiMP."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.core.storage import writing

BLIMP_COLUMNS = {"prompt": "one_prefix_prefix", "correct": "one_prefix_word_good", "wrong": "one_prefix_word_bad"}


def remembered(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result saved at `path`, measured first if it is not there. Delete the file to measure again."""
    if not path.exists():
        result = measure()
        with writing(path) as draft:
            draft.write_text(json.dumps(result, indent=1))
    stored: dict[str, Any] = json.loads(path.read_text())
    return stored
