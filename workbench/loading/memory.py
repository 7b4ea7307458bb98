"""Whether a model fits, judged from its config before any weight is fetched."""

from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.loading.hub import model_class
from workbench.support.errors import WorkbenchError

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_ONE_DEVICE = "It is built on one device. Leave room there, for instance with max_memory in the original's device_map."


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:  # a container sees its host's memory
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def check_fits(name: str, config: Any, device: torch.device, dtype: torch.dtype, fix: str = _ONE_DEVICE) -> None:
    if getattr(config, "quantization_config", None):  # its size does not follow from the dtype
        return
    with torch.device("meta"):
        parameters = model_class(config).from_config(config, trust_remote_code=False).num_parameters()
    check_room(name, parameters, device, dtype, fix)


def check_room(name: str, parameters: int, device: torch.device, dtype: torch.dtype, fix: str = _ONE_DEVICE) -> None:
    needed, free = parameters * dtype.itemsize, free_bytes(device)
    if needed > free:
        raise WorkbenchError(
            f"{name} is too big for memory: its {parameters / 1e9:.1f} billion parameters need {needed / 1e9:.1f} GB "
            f"in {str(dtype).removeprefix('torch.')}, and {free / 1e9:.1f} GB is free on {device}. {fix}"
        )
