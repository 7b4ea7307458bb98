"""Hooks on a model's sites, by their names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from workbench.hooks.hooks import Hook, HookOrder, SiteHook, Tap, attached, edits_in
from workbench.hooks.layout import TokenLayout, Tracker, hooks_in, runner_layout
from workbench.hooks.points import points
from workbench.hooks.positions import AtChosen, Positions, Selection
from workbench.model.sites import find_site, site_module, under_features
from workbench.running.arithmetic import centred_keys, float32_head
from workbench.running.runner import plain_kernel
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import first_key

if TYPE_CHECKING:
    from workbench.model.model import Model


@contextmanager
def hooked(
    model: Model, hooks: Mapping[str, Hook], *, reads: bool = False, allows_packing: bool = True
) -> Iterator[None]:
    """Run each hook at the site of its name during the block. It is an error if one never runs.

    With `reads`, the hooks run after all edits at their site. `allows_packing` promises that they work on any layout of
    tokens, so that the runner may pack sequences into prefix trees.
    """
    site_hooks = []
    for name, hook in hooks.items():
        order = HookOrder.READ if reads else HookOrder.EDIT
        if isinstance(hook, Tap):
            order = HookOrder.TAP
        site_hooks.append(SiteHook(name, find_site(model, name), hook, order, allows_packing))
    entry = model.structure.entry
    with ExitStack() as stack:
        for site_hook in site_hooks:
            if under_features(site_hook.name) != site_hook.name:
                stack.enter_context(_running_sae(model, site_hook))
            if site_hook.site.side == "pattern":
                site_hook.allows_packing = False  # in a tree, its keys would be those of other sequences too
                stack.enter_context(plain_kernel(model))
        if site_hooks:
            head = model.hf.get_output_embeddings()
            _Correction(partial(centred_keys, keep_values=True)).register(model.hf.get_submodule(entry), stack)
            _Correction(partial(float32_head, head)).register(model.hf, stack)
        if site_hooks and not reads:
            _CheckpointingGuard(model.hf).register(model.hf.get_submodule(entry), stack)
        stack.enter_context(attached(model.hf, entry, site_hooks))
        yield
    for site_hook in site_hooks:
        if not site_hook.fired:
            raise WorkbenchError(
                f"The hook on {site_hook.name!r} never fired. Run this model inside the block, "
                "and hook a module that its forward pass calls."
            )


def hooked_at(
    model: Model, hooks: Mapping[str, Hook], selection: Selection, *, allows_packing: bool = True
) -> AbstractContextManager[None]:
    """The same for edits that change only the chosen tokens."""
    if selection.everything:
        return hooked(model, hooks, allows_packing=allows_packing)
    at_chosen = {
        name: hook if isinstance(hook, Tap) else AtChosen(name, hook, selection) for name, hook in hooks.items()
    }
    return hooked(model, at_chosen, allows_packing=False)


def editing(
    model: Model, hooks: Mapping[str, Hook], positions: Positions, *, allows_packing: bool = True
) -> AbstractContextManager[None]:
    """The same as a block that can be entered again. A position that never comes is an error."""
    chosen = model.select(positions)

    @contextmanager
    def start() -> Iterator[None]:
        selection = model.select(chosen.part or chosen.numbers or chosen.texts)  # each entry has met nothing yet
        with hooked_at(model, hooks, selection, allows_packing=allows_packing):
            yield
        if hooks:
            selection.check_seen()

    return _Reusable(start)


def edits_reach_text(module: nn.Module) -> bool:
    """Whether perplexity can show each edit's harm. It meets no generated token, and scores nothing after the last."""
    return all(hook.selection.reaches_any_text for _, hook in edits_in(module) if isinstance(hook, AtChosen))


def are_active(model: Model, hooks: Mapping[str, Hook]) -> bool:
    """Whether these edits act now, at all positions. An edit makes new hooks each time, which have equal `args`."""
    active = [(site, getattr(hook, "args", hook)) for site, hook in edits_in(model.hf)]
    return all((site, getattr(hook, "args", hook)) in active for site, hook in hooks.items())


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether the module has PyTorch hooks that are not ours."""
    return not all(
        isinstance(hook, SiteHook | Tracker | _Correction | _CheckpointingGuard) for hook in hooks_in(module)
    )


def _running_sae(model: Model, on_features: SiteHook) -> AbstractContextManager[Any]:
    """Runs the SAE that is attached at a site, and sends its features through the point that the hook is on."""
    name = under_features(on_features.name)
    point_name = on_features.site.path.rpartition(".")[2]
    dictionary = model.dictionaries[name]

    def install(holder: Any) -> AbstractContextManager[None]:
        def splice(value: Tensor, layout: TokenLayout) -> Tensor | None:
            return dictionary.splice(value, getattr(holder, point_name))

        return attached(
            model.hf, model.structure.entry, [SiteHook(name, find_site(model, name), splice, HookOrder.SPLICE)]
        )

    return points(site_module(model, name), (point_name,), install)


class _Correction:
    """Hooks before and after a module, which put the user's own passes of it inside a block that corrects rounding."""

    allows_packing = True

    def __init__(self, make_block: partial[AbstractContextManager[Any]]) -> None:
        self.make_block = make_block
        self._open = ExitStack()

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        self._open.close()
        is_before = not output
        if is_before and runner_layout() is None and self._is_outermost(module):  # the runner corrects its own passes
            self._open.enter_context(self.make_block())

    def _is_outermost(self, module: nn.Module) -> bool:
        """Each of several nested blocks has such a correction, and one is enough."""
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, _Correction) and hook.make_block.func is self.make_block.func:
                return hook is self
        return False

    def register(self, module: nn.Module, stack: ExitStack) -> None:
        stack.callback(self._open.close)  # Ctrl-C skips the hook that comes after
        stack.enter_context(module.register_forward_pre_hook(self))
        stack.enter_context(module.register_forward_hook(self, always_call=True))


class _CheckpointingGuard:
    """Gradient checkpointing runs each block again in the backward pass, so the edits must still be there by then."""

    allows_packing = True

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.has_ended = False

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.hf.training and self.hf.is_gradient_checkpointing:
            states = output[first_key(output)]
            if states.requires_grad:
                states.register_hook(self._check_still_open)

    def _check_still_open(self, gradient: Tensor) -> None:
        if self.has_ended:
            raise WorkbenchError(
                "Gradient checkpointing would run the model again without its edits, and give wrong gradients. Call "
                "backward inside the `with` block, or call model.hf.gradient_checkpointing_disable() first."
            )

    def register(self, module: nn.Module, stack: ExitStack) -> None:
        stack.callback(setattr, self, "has_ended", True)
        stack.enter_context(module.register_forward_hook(self))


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
