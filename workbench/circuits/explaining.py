"""`wb.explain`: what each unit responds to, in the terms of the task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.causal.units import Unit, Units, by_site, check_units
from workbench.circuits.explanations import LEVEL, Explanation, Explanations
from workbench.circuits.interchange import Claim, Interchange
from workbench.circuits.lookup import Coded, best_variable, coded, fit_table, r_squared
from workbench.circuits.slots import Slots, check_positions
from workbench.core import runner
from workbench.core.packing import Batch, common_prefix
from workbench.core.sites import find_site
from workbench.core.tensors import to_numpy
from workbench.inputs.cases import answers_text
from workbench.inputs.reading import Cases
from workbench.inputs.splits import Split, as_split, set_numbers
from workbench.inputs.variables import FIELDS, Variable, read_variable
from workbench.loading.model import Model, check_model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_seed
from workbench.support.progress import progress

POSITIONS, MIN_SHARE = 4, 0.25  # a unit acts at its strongest few positions, down to this part of the strongest
MIN_CASES = 3  # on each side of the split, at a position
MIN_SETS = 10  # of held-out related cases
SHUFFLES = 499
MAX_ENTRIES = 200_000_000  # of the activations that are kept


class _Record(NamedTuple):
    """[case, slot, dimension] for one unit. NaN is a slot that a case lacks."""

    activations: np.ndarray
    slopes: np.ndarray


def explain(
    model: Model,
    cases: Cases | Split,
    units: Units,
    *,
    variables: Mapping[str, Variable] | None = None,
    metric: Metric | None = None,
    seed: int = 0,
) -> Explanations:
    """For each unit, find the variable of the cases that its activation follows, at a position where it acts.

        wb.explain(model, cases, found.units, variables={"plural": lambda case: case.correct == "are"})

    The candidates are the cases' groups, answers and tokens, your `variables` (functions of a case, or lists), and
    pairs of these. The best is scored on held-out cases against shuffles, and then tested by interchange.
    """
    check_model(model)
    if not (listed_units := list(dict.fromkeys(check_units(model, units)))):
        raise WorkbenchError(
            "There are no units to explain. Give some, such as a circuit's units or a repair's neurons."
        )
    if not isinstance(variables, Mapping | None):
        raise WorkbenchError(f"variables must map names to functions of a case, or to lists, not {variables!r:.80}.")
    listed, (search, validation, rest) = as_split(cases, check_seed(seed))
    known, held_out, sets = np.array(search + validation), np.array(rest), set_numbers(listed)
    values = {str(name): read_variable(repr(name), own, listed) for name, own in (variables or {}).items()}
    task, rng = MarginTask(model, listed, metric), np.random.default_rng(seed)
    check_positions(task, range(len(task)), "An explanation needs")
    slots = Slots(task.sequences)
    texts = slots.texts(model.encoder)
    candidates = [(0, coded(name, own, known.tolist())) for name, own in (values | _fields(task, values)).items()]
    for slot, ids in enumerate(slots.tokens().T.tolist()):
        names = dict(zip(distinct := sorted({*ids} - {-1}), model.encoder.token_labels(distinct), strict=True))
        own = [repr(names[token]) if token >= 0 else "none" for token in ids]
        candidates.append((slot, coded(_name(texts, slot), own, [])))
    candidates = [(slot, each) for slot, each in candidates if len(each.levels) > 1]
    records, states, state_slopes = _record(task, slots, listed_units)

    entries, claims = {}, []
    with progress("Explaining", len(records), "unit") as bar:
        for unit, record in records.items():
            entries[unit], claim = _explain(unit, record, candidates, texts, (known, held_out, sets), rng)
            claims += [claim] if claim and entries[unit].holds else []
            bar.update()
    test = Interchange(task, slots.of, states, state_slopes, known, held_out, sets, rng)
    for claim, (carries, p_value) in zip(claims, test.test(claims) if claims else [], strict=True):
        entries[claim.unit] = replace(entries[claim.unit], carries=carries, p_value=p_value)
    enough = len(set(sets[held_out])) >= MIN_SETS
    return Explanations([replace(each, enough_cases=enough) for each in entries.values()], texts, len(held_out))


def _fields(task: MarginTask, taken: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The cases' own columns, and the tokens at which their answers part."""
    names = dict(zip(FIELDS, ("the group", "the correct answer", "the wrong answer"), strict=True))
    found: dict[str, list[Any]] = {
        names[own]: [answers_text(getattr(case, own)) for case in task.cases] for own in FIELDS
    }
    for side in ("correct", "wrong"):
        firsts = [rests[0][:1] if (rests := getattr(each, side)) else () for each in task.tokenized]
        found[f"the {side} answer's next token"] = [
            repr("".join(task.model.encoder.token_labels(own))) for own in firsts
        ]
    return {name: own for name, own in found.items() if name not in taken}


def _name(texts: list[str], slot: int) -> str:
    before = ("".join(texts[max(slot - count, 0) : slot]) for count in range(3, -1, -1))
    shown = next(text for text in before if len(text) <= 12).lstrip() + f"[{texts[slot]}]"
    return f"{'the last token' if slot == len(texts) - 1 else f'token {slot}'} ({shown.replace(chr(10), '↵')})"


def _record(
    task: MarginTask, slots: Slots, units: Sequence[Unit]
) -> tuple[dict[Unit, _Record], np.ndarray, np.ndarray]:
    """Each unit's record, and each case's final state with the margin's gradient there.

    Tokens that all cases start with are left out, as nothing there depends on the case.
    """
    model, indexes = task.model, by_site(units)
    shapes = {unit: (len(task), len(slots), _width(model, unit)) for unit in units}
    if sum(map(np.prod, shapes.values())) > MAX_ENTRIES:
        raise WorkbenchError(
            "These units' activations on all tokens would take over 1.6 GB. Give fewer units or cases."
        )
    records = {unit: _Record(*np.full((2, *shape), np.nan, np.float32)) for unit, shape in shapes.items()}
    finals: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def readout(batch: Batch, hidden: Tensor) -> Tensor:
        state = hidden.detach().requires_grad_()
        (slope,) = torch.autograd.grad(task.objective(batch, state).sum(), state)
        finals.update(
            {row: (to_numpy(state[at]), to_numpy(slope[at])) for row, at in zip(batch.rows, batch.last, strict=True)}
        )
        return task.objective(batch, hidden)

    def work(batch: Batch) -> None:
        found = gradients(model, batch, list(indexes), readout)
        for row, trunk in zip(batch.rows, batch.nodes, strict=True):
            at = slots.of[row][batch.cached :]
            for unit, record in records.items():
                for kept, seen in zip(record, (found.activations, found.slopes), strict=True):
                    kept[row, at] = to_numpy(seen[unit.site][trunk, unit.index]).reshape(len(at), -1)

    for _ in runner.run(
        model, task.sequences, work, share="prefix", cache=common_prefix(task.sequences), label="Recording"
    ):
        pass
    states, slopes = map(np.stack, zip(*(finals[row] for row in range(len(task))), strict=True))
    return records, states, slopes


def _width(model: Model, unit: Unit) -> int:
    return math.prod((find_site(model, unit.site).shape or ())[1:])


def _explain(
    unit: Unit,
    record: _Record,
    candidates: list[tuple[int, Coded]],
    texts: list[str],
    split: tuple[np.ndarray, np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> tuple[Explanation, Claim | None]:
    """A candidate comes with the first slot that could respond to it."""
    known, held_out, sets = split
    present = np.isfinite(record.activations[:, :, 0])
    activations, slopes = np.nan_to_num(record.activations[known]), np.nan_to_num(record.slopes[known])
    mean = activations.sum(0) / present[known].sum(0).clip(1)[:, None]
    influence = np.abs(((activations - mean) * slopes).sum(2)).sum(0)  # what is the same in every case explains none
    varies = np.abs((activations - mean) * present[known, :, None]).max((0, 2)) > 1e-4 * np.abs(mean).max(1)
    influence = influence * varies * (np.minimum(present[known].sum(0), present[held_out].sum(0)) >= MIN_CASES)
    guesses = []
    for slot in np.argsort(-influence, kind="stable")[:POSITIONS].tolist():
        own = [each for first, each in candidates if first <= slot]
        if own and influence[slot] > 0 and influence[slot] >= MIN_SHARE * influence.max():
            guesses.append((*best_variable(own, record.activations[:, slot], known[present[known, slot]], sets), slot))
    if not guesses:
        slot = len(texts) - 1 - int(np.abs((activations * slopes).sum(2)).sum(0)[::-1].argmax())
        return Explanation(unit, slot, _name(texts, slot), 0.0, None, {}, 0.0, 0.0), None
    _, variable, slot = max(guesses, key=lambda guess: guess[0])
    values, fitted, tested = record.activations[:, slot], known[present[known, slot]], held_out[present[held_out, slot]]
    table = fit_table(variable, values, fitted)
    predicted = table[variable.codes[tested]]
    shuffles = [r_squared(rng.permutation(predicted), values[tested]) for _ in range(SHUFFLES)]
    seen = np.unique(variable.codes[fitted])
    along = np.linalg.svd(table[seen] - table[seen].mean(0), full_matrices=False)[2][0] if table.shape[1] > 1 else [1]
    entries = {variable.levels[code]: float(table[code] @ along) for code in seen}
    scores = r_squared(predicted, values[tested]), float(np.quantile(shuffles, 1 - LEVEL))
    share = float(influence[slot] / influence.sum())
    explanation = Explanation(unit, slot, _name(texts, slot), share, variable.name, entries, *scores)
    return explanation, Claim(unit, slot, variable, table, values, record.slopes[:, slot])
