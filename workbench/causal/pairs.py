"""A case's prompt beside its counterfactual, token for token."""

from dataclasses import replace

import torch

from workbench.core.answers import tokenize_case
from workbench.core.packing import Batch
from workbench.core.tokens import Tokens
from workbench.inputs.cases import locate
from workbench.measure.margins import MarginTask
from workbench.support.errors import WorkbenchError, naming


def counterfactual(task: MarginTask, row: int, *, any_length: bool = False) -> Tokens:
    """The tokens that take the place of a row's own."""
    case, own = task.cases[row], task.sequences[row]
    with naming(locate(case, row)):
        if case.counterfactual is None:
            raise WorkbenchError("Patching needs a counterfactual prompt, and this case has none. Add one.")
        other = replace(tokenize_case(task.model.encoder, case, case.counterfactual).shared, branches=own.branches)
        if len(other.ids) != len(own.ids) and not any_length:
            raise WorkbenchError(
                f"The prompt has {len(own.ids)} tokens and its counterfactual {len(other.ids)}. Patching lines them "
                "up token by token, so reword one until they match (see model.tokenize)."
            )
        if other.ids == own.ids:
            raise WorkbenchError("The counterfactual is identical to the prompt. Change what the answer depends on.")
    return other


def with_tokens(batch: Batch, others: list[Tokens]) -> Batch:
    """The same layout, with each row's tokens from `others`. Rows share no node, and cached tokens do not change."""
    ids = batch.layout.ids.clone()
    for row, paths in zip(batch.rows, batch.paths, strict=True):
        tokens = torch.tensor(others[row].ids[batch.cached :])
        for path in paths:
            ids.view(-1)[path[: len(tokens)]] = tokens
    return replace(batch, layout=replace(batch.layout, ids=ids))
