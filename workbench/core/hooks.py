"""PyTorch hooks on sites, which live for one `with` block.

At a site, edits run in the order in which their blocks were entered, and readers run after all edits: a recording holds
what the model really used, however the blocks nest.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.anatomy import ALL_COLUMNS
from workbench.core.model import ModelBase
from workbench.core.patterns import pattern_point
from workbench.core.positions import Positions, Selection, TokenLayout
from workbench.core.sites import Site, find_site
from workbench.core.tracking import Tracker, watching_generate
from workbench.support.errors import WorkbenchError

# Takes [batch, token, ...] and the pass's layout. Returns a replacement, or None to leave the activation alone.
Hook = Callable[[Tensor, TokenLayout], Tensor | None]


@dataclass(eq=False)
class _TorchHook:
    """Adapts a `Hook` to the arguments and outputs of a site's module."""

    name: str
    site: Site
    hook: Hook
    tracker: Tracker
    reads: bool
    allows_packing: bool
    fired: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], *output: Any) -> Any:
        carrier = output[0] if output else args
        value = carrier[0] if isinstance(carrier, tuple | Mapping) else carrier  # a ModelOutput takes indexes too
        if not isinstance(value, Tensor):
            raise WorkbenchError(f"{self.name!r} gives a {type(value).__name__}. Hook a module that gives a tensor.")
        changed = self._apply(value)
        if changed is None:
            return None
        if self.site.side == "shared input":
            value.copy_(changed)
            return None
        if isinstance(carrier, dict):
            carrier[next(iter(carrier))] = changed
            return carrier
        return (changed, *carrier[1:]) if isinstance(carrier, tuple) else changed

    def _apply(self, value: Tensor) -> Tensor | None:
        site, layout = self.site, self.tracker.layout
        if layout is None:
            raise WorkbenchError(f"{self.name!r} was called on its own. Inside the block, call the whole model.")
        self.fired, fused = True, site.columns != ALL_COLUMNS
        own = value[..., site.columns] if fused else value
        shown = own.clone() if site.side == "shared input" else own
        if site.shape is not None:  # splits heads, and undoes OPT's flattening of batch and position
            if own.numel() != layout.ids.numel() * torch.Size(site.shape).numel():
                raise WorkbenchError(
                    f"{self.name!r} has shape {tuple(own.shape)}, but should have width {site.shape} for "
                    "each token. The model's modules do not match its config; correct the config."
                )
            shown = shown.reshape(*layout.ids.shape, *site.shape)
        if (changed := self.hook(shown, layout)) is None:
            return None
        changed = changed.to(own).reshape(own.shape)
        if not fused:
            return changed
        whole = value.clone()
        whole[..., site.columns] = changed
        return whole

    def attach(self, stack: ExitStack) -> None:
        module, side = self.site.module, self.site.side
        if side == "pattern":
            module = stack.enter_context(pattern_point(module))
        before = side in ("input", "shared input")
        stack.enter_context(module.register_forward_pre_hook(self) if before else module.register_forward_hook(self))
        hooks: Any = module._forward_pre_hooks if before else module._forward_hooks
        for key, hook in list(hooks.items()):
            if isinstance(hook, _TorchHook) and hook.reads:
                hooks.move_to_end(key)


@contextmanager
def hooked(
    model: ModelBase, hooks: Mapping[str, Hook], *, reads: bool = False, allows_packing: bool = True
) -> Iterator[None]:
    """Run each hook at its site during the block.

    With `reads`, the hooks run after all edits at their site. `allows_packing` promises that they work on any layout of
    tokens, so that the runner may pack sequences into prefix trees.
    """
    entry = model.anatomy.base if model.supported else model.hf
    tracker = Tracker(entry)
    adapted = [_TorchHook(name, find_site(model, name), hooks[name], tracker, reads, allows_packing) for name in hooks]
    with ExitStack() as stack:
        if adapted:
            stack.enter_context(entry.register_forward_pre_hook(tracker, with_kwargs=True))
        if not allows_packing:
            stack.enter_context(watching_generate(model.hf, tracker))
        for hook in adapted:
            hook.attach(stack)
        yield
    for hook in adapted:
        if not hook.fired:
            raise WorkbenchError(
                f"The hook on {hook.name!r} never fired. Run this model inside the block, "
                "and hook a module that its forward pass calls."
            )


class _Reusable(AbstractContextManager[None]):
    """A block that can be entered again, so that a costly ablation is prepared once."""

    def __init__(self, start: Callable[[], AbstractContextManager[None]]) -> None:
        self._start = start
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        block = self._start()
        block.__enter__()
        self._open.append(block)

    def __exit__(self, *error: Any) -> bool | None:
        return self._open.pop().__exit__(*error)


def editing(
    model: ModelBase, hooks: Mapping[str, Hook], positions: Positions, *, allows_packing: bool = True
) -> AbstractContextManager[None]:
    """A reusable block in which the hooks change only the chosen tokens. A position that never comes is an error."""
    chosen = Selection(positions)

    @contextmanager
    def start() -> Iterator[None]:
        selection = deepcopy(chosen)
        with hooked_at(model, hooks, selection, allows_packing=allows_packing):
            yield
        if hooks:
            selection.check_seen()

    return _Reusable(start)


def hooked_at(
    model: ModelBase, hooks: Mapping[str, Hook], selection: Selection, *, allows_packing: bool = True
) -> AbstractContextManager[None]:
    def on_chosen(name: str, hook: Hook) -> Hook:
        def edit(value: Tensor, layout: TokenLayout) -> Tensor | None:
            chosen = token_mask(name, value, layout, selection)
            changed = hook(value, layout) if chosen.any() else None
            return None if changed is None else torch.where(broadcast_mask(chosen, value), changed.to(value), value)

        return edit

    if not selection.everything:
        hooks = {name: on_chosen(name, hook) for name, hook in hooks.items()}
    return hooked(model, hooks, allows_packing=allows_packing and selection.everything)


def token_mask(name: str, value: Tensor, layout: TokenLayout, selection: Selection) -> Tensor:
    if value.shape[:2] != layout.ids.shape:
        raise WorkbenchError(
            f"{name!r} has shape {tuple(value.shape)}, not [batch, position, ...], so positions cannot be chosen. "
            "Leave positions out, or use a site from model.sites."
        )
    return selection.mask(layout)


def broadcast_mask(mask: Tensor, value: Tensor) -> Tensor:
    """A [batch, token] mask that broadcasts over `value`."""
    return mask.to(value.device).reshape(*mask.shape, *[1] * (value.ndim - mask.ndim))


def packable(module: nn.Module) -> bool:
    """Whether every hook in the module works on any layout of tokens."""
    return all(getattr(hook, "allows_packing", False) for hook in hooks_in(module))


def hooks_in(module: nn.Module) -> list[Any]:
    """The hooks on a module and its parts, ours or not, except those that transformers leaves to capture outputs."""
    return [
        hook
        for part in module.modules()
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
        if not (getattr(hook, "__module__", None) or "").startswith("transformers.")
    ]


def edits_in(module: nn.Module) -> list[tuple[str, Hook]]:
    """Our active hooks that change activations, each with its site."""
    return [(hook.name, hook.hook) for hook in hooks_in(module) if isinstance(hook, _TorchHook) and not hook.reads]


def has_foreign_hooks(module: nn.Module) -> bool:
    return not all(isinstance(hook, _TorchHook | Tracker) for hook in hooks_in(module))
