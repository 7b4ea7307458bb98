"""PyTorch hooks on sites, which live for one `with` block.

At a site, edits run in the order in which their blocks were entered, and readers run after all edits: a recording holds
what the model really used, however the blocks nest. An SAE runs between the two.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from workbench.core.anatomy import ALL_COLUMNS
from workbench.core.model import ModelBase
from workbench.core.points import inner_point, points
from workbench.core.positions import Positions, Selection, TokenLayout, runner_layout
from workbench.core.precision import centred_keys, exact_logits
from workbench.core.sites import Site, find_site, site_order, under_features
from workbench.core.trace import first_key
from workbench.core.tracking import Tracker, watching_generate
from workbench.support.errors import WorkbenchError

# Takes [batch, token, ...] and the pass's layout. Returns a replacement, or None to leave the activation alone.
Hook = Callable[[Tensor, TokenLayout], Tensor | None]
_EDIT, _SAE, _READ = range(3)


@dataclass(eq=False)
class _TorchHook:
    """Adapts a `Hook` to the arguments and outputs of a site's module."""

    name: str
    site: Site
    hook: Hook
    tracker: Tracker
    turn: int  # at a site, hooks with a lower one run first
    allows_packing: bool
    fired: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], other: Any) -> Any:
        """`other` is the module's output or, before it runs, its keyword arguments."""
        before = self.site.side.endswith("input")
        carrier = args if before and args else other
        value = carrier if (key := first_key(carrier)) is None else carrier[key]
        if not isinstance(value, Tensor):
            raise WorkbenchError(f"{self.name!r} gives a {type(value).__name__}. Hook a module that gives a tensor.")
        changed = self._apply(value)
        if self.site.overwritten:  # the hook may have kept its tensor
            changed = (value if changed is None else changed).clone()
        if changed is None:
            return None
        if self.site.side == "shared input":
            value.copy_(changed)
            return None
        if isinstance(carrier, tuple):
            carrier = (*carrier[:key], changed, *carrier[key + 1 :])
        elif key is None:
            carrier = changed
        else:
            carrier[key] = changed
        return carrier if not before else (carrier, other) if args else (args, carrier)

    def _apply(self, value: Tensor) -> Tensor | None:
        site, layout = self.site, self.tracker.layout
        if layout is None:
            raise WorkbenchError(f"{self.name!r} was called on its own. Inside the block, call the whole model.")
        self.fired, fused = True, site.columns != ALL_COLUMNS
        own = value[..., site.columns] if fused else value
        shown = own.clone() if site.side == "shared input" else own if site.scale == 1 else own * site.scale
        if (
            site.shape is not None and site.side != "pattern"
        ):  # splits heads, and undoes OPT's flattening of batch and position
            if own.numel() != layout.ids.numel() * torch.Size(site.shape).numel():
                raise WorkbenchError(
                    f"{self.name!r} has shape {tuple(own.shape)}, but should have width {site.shape} for "
                    "each token. The model's modules do not match its config; correct the config."
                )
            shown = shown.reshape(*layout.ids.shape, *site.shape)
        if (changed := self.hook(shown, layout)) is None:
            return None
        changed = (changed if site.scale == 1 else changed / site.scale).to(own).reshape(own.shape)
        if not fused:
            return changed
        whole = value.clone()
        whole[..., site.columns] = changed
        return whole

    def attach(self, model: ModelBase, stack: ExitStack) -> None:
        module, side, shape = self.site[:3]
        if side == "features":
            install = partial(_spliced, model, under_features(self.name))
            module = stack.enter_context(points(module, (kind := f"features_{site_order(self.name)}",), install))
            module = getattr(module, kind)
        elif not side.endswith("put"):
            module = stack.enter_context(inner_point(module, side, shape[0] if shape else 0))
        before = side.endswith("input")
        stack.enter_context(
            module.register_forward_pre_hook(self, with_kwargs=True) if before else module.register_forward_hook(self)
        )
        hooks: Any = module._forward_pre_hooks if before else module._forward_hooks
        later = [key for key, hook in hooks.items() if isinstance(hook, _TorchHook) and hook.turn != _EDIT]
        for key in sorted(later, key=lambda key: hooks[key].turn):
            hooks.move_to_end(key)


class _Correction:
    """Hooks before and after a module, which put the user's own passes of it inside a block that corrects rounding."""

    allows_packing = True

    def __init__(self, block: partial[AbstractContextManager[Any]]) -> None:
        self.block, self.open = block, ExitStack()

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        self.open.close()
        if output or runner_layout() is not None:  # the runner corrects its own passes
            return
        ours = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _Correction))
        if self is next(hook for hook in ours if hook.block.func is self.block.func):  # once, however blocks nest
            self.open.enter_context(self.block())

    def attach(self, module: nn.Module, stack: ExitStack) -> None:
        stack.callback(self.open.close)  # Ctrl-C skips the hook that comes after
        stack.enter_context(module.register_forward_pre_hook(self))
        stack.enter_context(module.register_forward_hook(self, always_call=True))


@contextmanager
def _attached(model: ModelBase, hooks: Mapping[str, Hook], turn: int, packs: bool) -> Iterator[list[_TorchHook]]:
    entry = model.hf.get_submodule(model.structure.entry)
    tracker = Tracker(entry)
    adapted = [_TorchHook(name, find_site(model, name), hooks[name], tracker, turn, packs) for name in hooks]
    with ExitStack() as stack:
        if adapted:
            stack.enter_context(entry.register_forward_pre_hook(tracker, with_kwargs=True))
            _Correction(partial(centred_keys, keep_values=True)).attach(entry, stack)
            _Correction(partial(exact_logits, model.hf.get_output_embeddings())).attach(model.hf, stack)
        if not packs:
            stack.enter_context(watching_generate(model.hf, tracker))
        for hook in adapted:
            hook.attach(model, stack)
        yield adapted


def _spliced(model: ModelBase, site: str, holder: nn.Module) -> AbstractContextManager[Any]:
    """Runs the SAE that is attached at a site, with its features going through the holder's point."""
    (point,), dictionary = holder.children(), model.dictionaries[site]
    return _attached(model, {site: lambda value, layout: dictionary.splice(value, point)}, _SAE, True)


@contextmanager
def hooked(
    model: ModelBase, hooks: Mapping[str, Hook], *, reads: bool = False, allows_packing: bool = True
) -> Iterator[None]:
    """Run each hook at its site during the block.

    With `reads`, the hooks run after all edits at their site. `allows_packing` promises that they work on any layout of
    tokens, so that the runner may pack sequences into prefix trees.
    """
    with _attached(model, hooks, _READ if reads else _EDIT, allows_packing) as adapted:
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


@dataclass(eq=False)
class _AtChosen:
    """An edit that changes only the chosen tokens."""

    name: str
    hook: Hook
    selection: Selection

    def __call__(self, value: Tensor, layout: TokenLayout) -> Tensor | None:
        chosen = token_mask(self.name, value, layout, self.selection)
        changed = self.hook(value, layout) if chosen.any() else None
        return None if changed is None else torch.where(broadcast_mask(chosen, value), changed.to(value), value)


def hooked_at(
    model: ModelBase, hooks: Mapping[str, Hook], selection: Selection, *, allows_packing: bool = True
) -> AbstractContextManager[None]:
    if not selection.everything:
        hooks = {name: _AtChosen(name, hook, selection) for name, hook in hooks.items()}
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
    ours = [hook for hook in hooks_in(module) if isinstance(hook, _TorchHook)]
    return [(hook.name, hook.hook) for hook in ours if hook.turn == _EDIT]


def edits_reach_text(module: nn.Module) -> bool:
    """Whether perplexity can show each edit's harm. It meets no generated token, and scores nothing after the last."""
    chosen = [hook.selection for _, hook in edits_in(module) if isinstance(hook, _AtChosen)]
    return not any(each.part == "generated" or min(each.numbers, default=0) < 0 for each in chosen)


@contextmanager
def without_hooks(module: nn.Module) -> Iterator[None]:
    """Every hook in the module, ours or not, is set aside for the block."""
    with ExitStack() as stack:
        for part in module.modules():
            for hooks in filter(None, (part._forward_pre_hooks, part._forward_hooks)):
                stack.enter_context(patch.dict(hooks, clear=True))
        yield


def has_foreign_hooks(module: nn.Module) -> bool:
    return not all(isinstance(hook, _TorchHook | Tracker | _Correction) for hook in hooks_in(module))
