"""Path patching: what a head or an MLP does through chosen receivers alone."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.causal.pairs import counterfactual, with_tokens
from workbench.causal.patching import DIRECTIONS, Direction, Patching
from workbench.causal.paths import LOGITS, Inlet, Part, Paths
from workbench.causal.projections import QKV
from workbench.causal.units import Head
from workbench.core import runner
from workbench.core.packing import Batch, common_prefix
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choice, check_choices
from workbench.support.progress import progress


def patch_paths(
    model: Model,
    cases: Cases,
    to: Part | Iterable[Part] = LOGITS,
    *,
    via: str | Iterable[str] = QKV,
    direction: Direction = "noise",
    metric: Metric | None = None,
) -> Patching:
    """For each head and MLP in turn, give the receivers `to` its output on the counterfactual, and measure the margin.

        wb.plot(wb.patch_paths(model, cases, to=[wb.Head(9, 9), wb.Head(9, 6)], via="q"))

    Everything else still reads its real output. A receiver is "logits", a head, or an MLP such as "L5.MLP". `via` says
    which of a head's inputs get the patch: "q", "k", "v" or several. Heads that share a key or a value get it together.
    `direction` is as in `wb.patch`.
    """
    check_choice("direction", direction, DIRECTIONS)
    kinds = check_choices("via", via, QKV)
    task = MarginTask(model, cases, metric)
    others, paths = [counterfactual(task, row) for row in range(len(task))], Paths(model)
    receivers = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    for part in receivers or [None]:  # type: ignore[list-item]
        if part not in [*paths.sources[1:], LOGITS]:
            raise WorkbenchError(
                f"A receiver is 'logits', a wb.Head or an MLP such as 'L1.MLP' that the model has, not {part!r:.80}."
            )
    chosen = {
        inlet: torch.tensor(own)
        for inlet in paths.inlets
        if any(own := [each.via in ("", *kinds) and not {*each.parts}.isdisjoint(receivers) for each in inlet.inputs])
    }
    heads, senders = max(layer.heads for layer in model.layers), range(1, max(inlet.reach for inlet in chosen))
    if not senders:
        raise WorkbenchError(
            "No head or MLP comes before these receivers, so there is no path to patch. Choose later ones."
        )
    ends, changes = np.empty((len(task), 2)), np.full((len(task), model.n_layers, heads + 1), np.nan)

    def shift(change: Tensor, inlet: Inlet) -> Tensor:
        return chosen[inlet].to(change)[:, None, None] * change

    def work(batch: Batch) -> None:
        both = [batch, with_tokens(batch, others)]
        ends[batch.rows] = np.transpose([task.run(each) for each in both])
        own, other = both if direction == "noise" else both[::-1]
        moved = paths.changes(paths.read(own), paths.read(other))
        with runner.saving_streams(model, {inlet.layer for inlet in chosen}) as streams:
            before = np.array(task.run(own))
        for sender in senders:
            later, part = [inlet for inlet in chosen if inlet.reach > sender], paths.sources[sender]
            with paths.shifted(later, partial(shift, moved[sender])):
                after = task.run(own, streams[later[0].layer])
            changes[batch.rows, paths.layers[part], part.index if isinstance(part, Head) else heads] = after - before
            bar.update(len(batch.rows))

    with progress("Patching paths", len(task) * len(senders), "pass") as bar, torch.no_grad():
        for _ in runner.run(model, task.sequences, work, share="prefix", cache=common_prefix(task.sequences + others)):
            pass
    return Patching("paths", [*map(str, range(heads)), "MLP"], ends[:, 0], ends[:, 1], changes, direction)
