"""This process's place among those that torchrun or `accelerate launch` started. It needs no torch."""

import os

ALONE = "WORKBENCH_ALONE"  # set in the environment, each process works by itself


def world_size() -> int:
    launched = "MASTER_ADDR" in os.environ and "RANK" in os.environ and not os.environ.get(ALONE)
    return int(os.environ.get("WORLD_SIZE", "1")) if launched else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def is_main() -> bool:
    """Whether this is the first worker, which alone prints and writes files."""
    return rank() == 0


def local_rank() -> int | None:
    """The number of this process's GPU on its machine, if a launcher gave it one."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
