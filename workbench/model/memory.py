"""Whether a model fits, judged from its config before any weight is fetched."""

from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.model.hub import model_class
from workbench.support.errors import WorkbenchError

# In a container, psutil gives the host's memory, and none of our libraries gives the limit that would kill us.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_ONE_DEVICE = "It is built on one device. Leave room there, for instance with max_memory in the original's device_map."


def free_bytes(device: torch.device) -> int:
    """How much more memory this process can take on a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        limit = path.read_text().strip() if path.is_file() else ""
        if limit.isdigit():  # "max" is no limit
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def check_fits(name: str, config: Any, device: torch.device, dtype: torch.dtype, fix: str = _ONE_DEVICE) -> None:
    """Fails if a model of this config would not fit. The message ends with `fix`."""
    if getattr(config, "quantization_config", None):  # its size does not follow from the dtype
        return
    with torch.device("meta"):
        parameters = model_class(config).from_config(config, trust_remote_code=False).num_parameters()
    check_room(name, parameters, device, dtype, fix)


def check_room(name: str, parameters: int, device: torch.device, dtype: torch.dtype, fix: str = _ONE_DEVICE) -> None:
    """The same for a number of parameters."""
    needed = parameters * dtype.itemsize
    free = free_bytes(device)
    if needed > free:
        raise WorkbenchError(
            f"{name} is too big for memory: its {parameters / 1e9:.1f} billion parameters need {needed / 1e9:.1f} GB "
            f"in {str(dtype).removeprefix('torch.')}, and {free / 1e9:.1f} GB is free on {device}. {fix}"
        )
