"""Pretend accelerators. Their tensors compute on the CPU, but refuse to mix with others where CUDA's would.
Like Apple's MPS, they have no float64.

That finds a tensor on the wrong device with no GPU at hand. Importing this changes torch for good, so `test_devices.py`
gives it a process of its own.
"""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

CPU, aten = torch.device("cpu"), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # the indexes may be on the CPU


class Backend(_DummyBackendModule):
    def is_available(self):
        return False  # so that no library moves work there by itself

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        pass


_setup_privateuseone_for_python_backend("pretend", Backend())
torch.__future__.set_overwrite_module_params_on_conversion(True)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()


def _device_of(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if func.overloadpacket is aten.copy_:
        return args[0].device
    devices = {
        each.device for each in tensors if isinstance(each, Away) or (each.ndim and func.overloadpacket not in INDEXING)
    }
    if func.overloadpacket in INDEXING:
        devices |= {args[0].device, *(each.device for each in args[2:3] if each.ndim)}
    elif func._schema.is_mutable:
        devices |= {tensors[0].device}
    if len(devices) > 1 and any(isinstance(each, Away) for each in tensors):
        raise RuntimeError(f"{func} got tensors on {devices}.")
    return kwargs.get("device") or next(iter(devices), CPU)


def _run(func, args, kwargs):
    device = _device_of(func, args, kwargs)
    away = device.type == "pretend"
    bare, options = tree_map_only(Away, lambda each: each.held, (args, kwargs))
    result = func(*bare, **options | ({"device": CPU} if away and "device" in options else {}))
    if away and any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
        raise TypeError(f"{func} made a float64 tensor on {device}, which like Apple's MPS has none.")
    if func._schema.is_mutable and isinstance(args[0], torch.Tensor) and "out" not in kwargs:
        reshaped = isinstance(args[0], Away) and args[0].shape != result.shape
        return return_and_correct_aliasing(func, args, kwargs, Away(result, device)) if reshaped else args[0]
    return tree_map_only(torch.Tensor, lambda each: Away(each, device), result) if away else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class Literals(TorchFunctionMode):
    """What no dispatch mode sees: tensors that are made from Python's values, and the start of a backward pass."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            # Autograd has no thread for each pretend device. This is set here, as inference_mode(False) resets it.
            with torch.autograd.set_multithreading_enabled(False):
                return func(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": CPU}).to(kwargs["device"])
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(own := args[0], Away):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(each) if isinstance(each, list) and each else each for each in parts)
            values = [
                torch.as_tensor(each, dtype=own.dtype).to(own.device) if isinstance(each, int | float) else each
                for each in args[2:]
            ]
            return func(own, index, *values)
        return func(*args, **kwargs)


class Mover(AlignDevicesHook):
    def init_hook(self, module):
        return module.to(self.execution_device) if self.place_submodules else module


def spread(hf, places):
    """As accelerate's dispatch_model does, which cannot build pretend weights."""
    for name, device in places.items():
        add_hook_to_module(hf.get_submodule(name), Mover(device, place_submodules=True, skip_keys="past_key_values"))
    return add_hook_to_module(hf, Mover(next(iter(places.values())), io_same_device=True, skip_keys="past_key_values"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    with Factories(), Literals():
        return (yield)
