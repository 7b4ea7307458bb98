"""This process's place among those that torchrun or `accelerate launch` started.

accelerate's `PartialState` knows it too, but making one waits until every process has. These answer at once.
"""

import os

ALONE = "WORKBENCH_ALONE"  # set in the environment, each process works by itself


def world_size() -> int:
    """How many processes share the work."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ or os.environ.get(ALONE):
        return 1
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    """This process's number, from 0. The first alone prints and writes files."""
    return int(os.environ["RANK"]) if world_size() > 1 else 0
