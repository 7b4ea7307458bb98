"""This process's place among those that torchrun or `accelerate launch` started. It needs no torch."""

import os

ALONE = "WORKBENCH_ALONE"  # set in the environment, each process works by itself


def count() -> int:
    launched = "MASTER_ADDR" in os.environ and "RANK" in os.environ and not os.environ.get(ALONE)
    return int(os.environ.get("WORLD_SIZE", "1")) if launched else 1


def rank() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def leads() -> bool:
    """The first worker prints, and writes the files."""
    return rank() == 0


def gpu() -> int | None:
    """Which of its machine's GPUs is this process's."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
