"""PyTorch hooks on sites, which live for one `with` block.

At a site, edits run in the order in which their blocks were entered, and readers run after all edits: a recording holds
what the model really used, however the blocks nest.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from workbench.core.positions import Frame, Positions, Selection
from workbench.core.sites import Site, find_site
from workbench.core.tracking import Tracker, watching_generate
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.core.model import Model

# Takes [batch, token, ...] and the pass's frame. Returns a replacement, or None to leave the activation alone.
Tap = Callable[[Tensor, Frame], Tensor | None]


class _Hook:
    def __init__(self, site: Site, tap: Tap, tracker: Tracker, reads: bool, tokenwise: bool) -> None:
        self.site, self.tap, self.tracker, self.reads, self.tokenwise = site, tap, tracker, reads, tokenwise
        self.fired = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], *output: Any) -> Any:
        carrier = output[0] if output else args
        value = carrier[0] if isinstance(carrier, tuple | Mapping) else carrier  # a ModelOutput takes indexes too
        if not isinstance(value, Tensor):
            raise WorkbenchError(
                f"{self.site.name!r} gives a {type(value).__name__}. Hook a module that gives a tensor."
            )
        frame = self.tracker.frame
        if frame is None:
            raise WorkbenchError(f"{self.site.name!r} was called on its own. Inside the block, call the whole model.")
        self.fired = True
        shown = value.clone() if self.site.side == "shared input" else value
        if self.site.shape is not None:  # splits heads, and undoes OPT's flattening of batch and position
            if value.numel() != frame.ids.numel() * torch.Size(self.site.shape).numel():
                raise WorkbenchError(
                    f"{self.site.name!r} has shape {tuple(value.shape)}, but should have width {self.site.shape} for "
                    "each token. The model's modules do not match its config; correct the config."
                )
            shown = shown.reshape(*frame.ids.shape, *self.site.shape)
        changed = self.tap(shown, frame)
        if changed is None:
            return None
        changed = changed.to(value).reshape(value.shape)
        if self.site.side == "shared input":
            value.copy_(changed)
            return None
        if isinstance(carrier, dict):
            carrier[next(iter(carrier))] = changed
            return carrier
        return (changed, *carrier[1:]) if isinstance(carrier, tuple) else changed

    def attach(self) -> torch.utils.hooks.RemovableHandle:
        module = self.site.module
        if self.site.side == "output":
            handle, hooks = module.register_forward_hook(self), module._forward_hooks
        else:
            handle, hooks = module.register_forward_pre_hook(self), module._forward_pre_hooks
        for key, hook in list(hooks.items()):
            if isinstance(hook, _Hook) and hook.reads:
                hooks.move_to_end(key)  # type: ignore[attr-defined]
        return handle


@contextmanager
def tapped(model: "Model", taps: Mapping[str, Tap], *, reads: bool = False, tokenwise: bool = True) -> Iterator[None]:
    """Run each tap at its site during the block.

    `tokenwise` promises that the taps work on any layout of tokens, so that the runner may pack them.
    """
    sites = [find_site(model, name) for name in taps]  # every name is checked before any hook goes in
    entry = model.anatomy.base if model.supported else model.hf
    tracker = Tracker(entry)
    hooks = [_Hook(site, taps[site.name], tracker, reads, tokenwise) for site in sites]
    with ExitStack() as stack:
        if hooks:
            stack.enter_context(entry.register_forward_pre_hook(tracker, with_kwargs=True))
        if not tokenwise:
            stack.enter_context(watching_generate(model.hf, tracker))
        for hook in hooks:
            stack.enter_context(hook.attach())
        yield
    for hook in hooks:
        if not hook.fired:
            raise WorkbenchError(
                f"The hook on {hook.site.name!r} never fired. Run this model inside the block, "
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


def edited(
    model: "Model", taps: Mapping[str, Tap], positions: Positions, *, tokenwise: bool = True
) -> AbstractContextManager[None]:
    """Like `tapped`, but only the chosen tokens keep the change, and each of them must come."""
    chosen = Selection(positions)

    @contextmanager
    def start() -> Iterator[None]:
        selection = deepcopy(chosen)
        with tapped_at(model, taps, selection, tokenwise=tokenwise):
            yield
        if taps:
            selection.check_seen()

    return _Reusable(start)


def tapped_at(
    model: "Model", taps: Mapping[str, Tap], selection: Selection, *, tokenwise: bool = True
) -> AbstractContextManager[None]:
    def on_chosen(name: str, tap: Tap) -> Tap:
        def edit(value: Tensor, frame: Frame) -> Tensor | None:
            chosen = token_mask(name, value, frame, selection)
            changed = tap(value, frame) if chosen.any() else None
            return None if changed is None else torch.where(spread(chosen, value), changed.to(value), value)

        return edit

    if not selection.everything:
        taps = {name: on_chosen(name, tap) for name, tap in taps.items()}
    return tapped(model, taps, tokenwise=tokenwise and selection.everything)


def token_mask(name: str, value: Tensor, frame: Frame, selection: Selection) -> Tensor:
    if value.shape[:2] != frame.ids.shape:
        raise WorkbenchError(
            f"{name!r} has shape {tuple(value.shape)}, not [batch, position, ...], so positions cannot be chosen. "
            "Leave positions out, or use a site from model.sites."
        )
    return selection.mask(frame)


def spread(mask: Tensor, value: Tensor) -> Tensor:
    """A [batch, token] mask that broadcasts over `value`."""
    return mask.to(value.device).reshape(*mask.shape, *[1] * (value.ndim - mask.ndim))


def layout_free(module: nn.Module) -> bool:
    """Whether every hook in the module works on any layout of tokens."""
    return all(getattr(hook, "tokenwise", False) for hook in hooks_in(module))


def hooks_in(module: nn.Module) -> list[Any]:
    """The hooks on a module and its parts, ours or not, except those that transformers leaves to capture outputs."""
    return [
        hook
        for part in module.modules()
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
        if not (getattr(hook, "__module__", None) or "").startswith("transformers.")
    ]
