"""`wb.patch_paths`: what a head or an MLP does through chosen receivers alone (Wang et al., 2022, arXiv 2211.00593)."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Case, Head, Model, Patching, WorkbenchError
from workbench.studies.circuits.paths import LOGITS, Inlet, Part, Paths
from workbench.toolkit import (
    DIRECTIONS,
    QKV,
    Batch,
    Cases,
    Direction,
    MarginTask,
    check_choice,
    check_choices,
    common_prefix,
    counterfactual,
    progress,
    runner,
    with_tokens,
)


class _PatchedCase(NamedTuple):
    on_prompt: float  # the margin with no patch
    on_counterfactual: float
    changes: np.ndarray  # [layer, column], patched − unpatched. The heads come first, and the MLP last.


def patch_paths(
    model: Model,
    cases: Cases,
    to: Part | Iterable[Part] = LOGITS,
    *,
    via: str | Iterable[str] = QKV,
    direction: Direction = "noise",
    metric: Callable[[Tensor, Case], Tensor] | None = None,
) -> Patching:
    """For each head and MLP in turn, gives the receivers `to` its output on the counterfactual. It returns a
    `Patching` with the changes in the margin.

        wb.plot(wb.patch_paths(model, cases, to=[wb.Head(9, 9), wb.Head(9, 6)], via="q"))

    Everything else still reads its real output. A receiver is "logits", a head, or an MLP such as "L5.MLP". `via` says
    which of a head's inputs get the patch: "q", "k", "v" or several. Heads that share a key or a value get it together.
    `direction` is as in `wb.patch`.
    """
    check_choice("direction", direction, DIRECTIONS)
    vias = check_choices("via", via, QKV)
    task = MarginTask(model, cases, metric)
    counterfactuals = [counterfactual(task, row) for row in range(len(task))]
    paths = Paths(model)
    receiving = _receiving_inputs(paths, _check_receivers(paths, to), vias)
    senders = range(1, max(inlet.reach for inlet in receiving))  # source 0 is the embedding
    if not senders:
        raise WorkbenchError(
            "No head or MLP comes before these receivers, so there is no path to patch. Choose later ones."
        )
    n_heads = max(layer.heads for layer in model.layers)

    def shift(change: Tensor, inlet: Inlet) -> Tensor:
        return receiving[inlet].to(change)[:, None, None] * change

    def patch_batch(prompts: Batch) -> list[_PatchedCase]:
        others = with_tokens(prompts, counterfactuals)
        on_prompts, on_counterfactuals = task.run(prompts), task.run(others)
        patched, donor = (prompts, others) if direction == "noise" else (others, prompts)
        output_changes = paths.changes(paths.read(patched), paths.read(donor))
        with runner.saving_streams(model, {inlet.layer for inlet in receiving}) as streams:
            before = np.array(task.run(patched))

        changes = np.full((len(before), model.n_layers, n_heads + 1), np.nan)
        for sender in senders:
            later_inlets = [inlet for inlet in receiving if inlet.reach > sender]
            with paths.shifted(later_inlets, partial(shift, output_changes[sender])):
                after = task.run(patched, resume=streams[later_inlets[0].layer])
            part = paths.sources[sender]
            column = part.index if isinstance(part, Head) else n_heads
            changes[:, paths.layers[part], column] = after - before
            bar.update(len(before))
        return list(map(_PatchedCase, on_prompts, on_counterfactuals, changes))

    cached = common_prefix(task.sequences + counterfactuals)
    with progress("Patching paths", len(task) * len(senders), "pass") as bar, torch.no_grad():
        results = runner.collect(model, task.sequences, patch_batch, share="prefix", cache=cached)
    return Patching(
        over="paths",
        columns=[str(head) for head in range(n_heads)] + ["MLP"],
        baseline=np.array([result.on_prompt for result in results]),
        counterfactual=np.array([result.on_counterfactual for result in results]),
        changes=np.stack([result.changes for result in results]),
        direction=direction,
    )


def _check_receivers(paths: Paths, to: Part | Iterable[Part]) -> list[Part]:
    receivers: list[Any] = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    allowed = [*paths.layers, LOGITS]
    for receiver in receivers or [None]:  # an empty list is refused too
        if receiver not in allowed:
            raise WorkbenchError(
                "A receiver is 'logits', a wb.Head or an MLP such as 'L1.MLP' that the model has, "
                f"not {receiver!r:.80}."
            )
    return receivers


def _receiving_inputs(paths: Paths, receivers: list[Part], vias: Sequence[str]) -> dict[Inlet, Tensor]:
    """For each inlet that has a receiver, whether each of its inputs gets the patch."""
    receiving = {}
    for inlet in paths.inlets:
        gets_patch = []
        for parts, via in inlet.inputs:
            is_receiver = any(part in receivers for part in parts)
            gets_patch.append(is_receiver and (not via or via in vias))
        if any(gets_patch):
            receiving[inlet] = torch.tensor(gets_patch)
    return receiving
