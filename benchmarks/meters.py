"""Seconds, peak memory and arithmetic of a piece of work. Memory on a CPU needs Linux with glibc."""

import ctypes
import gc
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.running.arithmetic import onednn_matmuls


def _status(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def metered(work: Callable[[], object], device: torch.device) -> tuple[object, dict[str, float]]:
    """Its result, its seconds, and the most megabytes that it added to the device's memory."""
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = torch.cuda.memory_allocated() if on_gpu else _status("VmRSS"), time.perf_counter()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() if on_gpu else _status("VmHWM")
    return result, {"seconds": seconds, "megabytes": (peak - before) / 2**20}


class Arithmetic(TorchDispatchMode):
    """Counts the floating-point operations of products with weights."""

    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in ("mm", "addmm", "_linear_pointwise"):
            self.operations += 2 * result.numel() * args[name == "addmm"].shape[-1]
        return result


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in large matrix products, at best, by the BLAS or by oneDNN."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    times = [metered(lambda: F.linear(matrix, matrix, None), device)[1]["seconds"] for _ in range(5)]
    with onednn_matmuls(device):
        times += [metered(lambda: F.linear(matrix, matrix, None), device)[1]["seconds"] for _ in range(5)]
    return 2 * size**3 / min(times)
