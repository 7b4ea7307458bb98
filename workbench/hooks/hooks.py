"""PyTorch hooks that live for one `with` block.

    site = Site("model.layers.3.mlp.down_proj", "input", (1536,))
    with attached(hf, "model", [SiteHook("neurons", site, lambda value, layout: 2 * value)]):
        hf(ids)

At a site, edits run in the order in which their blocks were entered, and readers run after all edits. So a recording
holds what the model really used, however the blocks nest.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from workbench.hooks.layout import TokenLayout, Tracker, hooks_in, watching_generate
from workbench.hooks.points import inner_point
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import first_key, replaced

# Takes [batch, token, ...] and the pass's layout. Returns a replacement, or None to leave the activation alone.
Hook = Callable[[Tensor, TokenLayout], Tensor | None]

# Where a module holds a site's tensor. Other modules read a "shared input" too, so an edit of it must go in place. The
# last four exist only inside the module's forward pass; see `points.py`.
Side = Literal["input", "shared input", "output", "pattern", "router", "weights", "neurons"]
MODULE_SIDES = ("input", "shared input", "output")

Columns = slice | list[int]  # a part of a linear map's outputs
ALL_COLUMNS = slice(None)


class Site(NamedTuple):
    """Where an activation is. A module's path stays true when an adapter wraps the module."""

    path: str
    side: Side
    shape: tuple[int, ...] | None = None  # after [batch, position]; None leaves the tensor as the module has it
    scale: float = 1.0  # the model multiplies the tensor by this before it adds it to the stream
    overwritten: bool = False  # the model later changes the tensor in place
    columns: Columns = ALL_COLUMNS  # where a module fuses several sites, this one's part of its output

    @property
    def n_units(self) -> int:
        """How many neurons, heads or channels it has."""
        return self.shape[0] if self.shape else 0


class HookOrder(IntEnum):
    """At one site, hooks run in this order."""

    EDIT = 0
    SPLICE = 1  # it puts another computation in, such as an SAE, which must see the edits and be seen by the readers
    READ = 2
    TAP = 3  # it hands the activation on to a later edit, so a gradient must reach it through the readers


class Tap:
    """A hook that keeps its site's activation, for an edit further on in the same pass."""

    args = ()  # by which `edits_in`'s callers compare hooks

    def __call__(self, value: Tensor, layout: TokenLayout) -> None:
        self._kept = value

    def take(self) -> Tensor:
        """It lets go of the activation, which would otherwise keep a pass's whole graph alive."""
        value = self._kept
        del self._kept
        return value


@dataclass(eq=False)
class SiteHook:
    """A `Hook` at a site. PyTorch calls this with the arguments and outputs of the site's module."""

    name: str  # for error messages
    site: Site
    hook: Hook
    order: HookOrder = HookOrder.EDIT
    allows_packing: bool = True  # a promise that the hook works on any layout of tokens
    tracker: Tracker | None = None
    fired: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs_or_output: Any) -> Any:
        if not self.site.side.endswith("input"):
            return self._change_first_tensor(kwargs_or_output)
        if args:
            new_args = self._change_first_tensor(args)
            return None if new_args is None else (new_args, kwargs_or_output)
        new_kwargs = self._change_first_tensor(kwargs_or_output)
        return None if new_kwargs is None else (args, new_kwargs)

    def _change_first_tensor(self, carrier: Any) -> Any:
        """`carrier` is a tensor, or a tuple or dict that holds one. Returns a new one, or None if it stays."""
        key = first_key(carrier)
        value = carrier if key is None else carrier[key]
        if not isinstance(value, Tensor):
            raise WorkbenchError(f"{self.name!r} gives a {type(value).__name__}. Hook a module that gives a tensor.")
        changed = self._run_hook(value)
        if self.site.overwritten:  # the hook may have kept its tensor
            changed = (value if changed is None else changed).clone()
        if changed is None:
            return None
        if self.site.side == "shared input":
            value.copy_(changed)
            return None
        if key is None:
            return changed
        if isinstance(carrier, tuple):
            return (*carrier[:key], changed, *carrier[key + 1 :])
        carrier[key] = changed
        return carrier

    def _run_hook(self, value: Tensor) -> Tensor | None:
        """Shows the hook its part of the module's tensor as [batch, token, ...], and puts the hook's answer back."""
        if self.tracker is None or self.tracker.layout is None:
            raise WorkbenchError(f"{self.name!r} was called on its own. Inside the block, call the whole model.")
        self.fired = True
        site, layout = self.site, self.tracker.layout
        is_fused = site.columns != ALL_COLUMNS
        part = value[..., site.columns] if is_fused else value
        shown = part
        if site.side == "shared input":
            shown = part.clone()
        elif site.scale != 1:
            shown = part * site.scale
        n_forgotten = 0
        if site.side == "pattern" and not layout.from_runner:  # a sliding cache drops the earliest keys
            n_forgotten = max(self.tracker.length - shown.shape[-1], 0)
            shown = F.pad(shown, (n_forgotten, 0))
        elif site.side != "pattern" and site.shape is not None:
            shown = self._by_token(shown, site.shape, layout)

        changed = self.hook(shown, layout)
        if changed is None:
            return None
        if n_forgotten:
            changed = changed[..., n_forgotten:]
        if site.scale != 1:
            changed = changed / site.scale
        changed = changed.to(part).reshape(part.shape)
        if not is_fused:
            return changed
        whole = value.clone()
        whole[..., site.columns] = changed
        return whole

    def _by_token(self, value: Tensor, shape: tuple[int, ...], layout: TokenLayout) -> Tensor:
        """Splits the heads, and undoes OPT's flattening of batch and position."""
        if value.numel() != layout.ids.numel() * math.prod(shape):
            raise WorkbenchError(
                f"{self.name!r} has shape {tuple(value.shape)}, but should have width {shape} for "
                "each token. The model's modules do not match its config; correct the config."
            )
        return value.reshape(*layout.ids.shape, *shape)

    def register(self, hf: nn.Module, stack: ExitStack) -> None:
        """Puts this on its module until the stack closes."""
        module = hf.get_submodule(self.site.path)
        if self.site.side not in MODULE_SIDES:
            module = stack.enter_context(inner_point(module, self.site.side, self.site.n_units))
        registered: Any
        if self.site.side.endswith("input"):
            stack.enter_context(module.register_forward_pre_hook(self, with_kwargs=True))
            registered = module._forward_pre_hooks
        else:
            stack.enter_context(module.register_forward_hook(self))
            registered = module._forward_hooks
        for order in (HookOrder.SPLICE, HookOrder.READ, HookOrder.TAP):
            for key, hook in list(registered.items()):
                if isinstance(hook, SiteHook) and hook.order == order:
                    registered.move_to_end(key)


@contextmanager
def attached(hf: nn.Module, entry: str, hooks: Sequence[SiteHook]) -> Iterator[None]:
    """The hooks run during the block. `entry` is the path of the module that takes the token ids."""
    entry_module = hf.get_submodule(entry)
    tracker = Tracker(entry_module)
    with ExitStack() as stack:
        if hooks:
            stack.enter_context(entry_module.register_forward_pre_hook(tracker, with_kwargs=True))
        if not all(hook.allows_packing for hook in hooks):
            stack.enter_context(watching_generate(hf, tracker))
        for hook in hooks:
            hook.tracker = tracker
            hook.register(hf, stack)
        yield


def edits_in(module: nn.Module) -> list[tuple[str, Hook]]:
    """Our active hooks that change activations or feed such a change, each with the name of its site."""
    edits = []
    for hook in hooks_in(module):
        if isinstance(hook, SiteHook) and hook.order in (HookOrder.EDIT, HookOrder.TAP):
            edits.append((hook.name, hook.hook))
    return edits


@contextmanager
def without_hooks(module: nn.Module) -> Iterator[None]:
    """Every hook in the module, ours or not, is set aside for the block."""
    with ExitStack() as stack:
        for part in module.modules():
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                if getattr(part, name):
                    stack.enter_context(replaced(part, name, OrderedDict()))
        yield
