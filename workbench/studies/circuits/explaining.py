"""`wb.explain`: what each unit responds to, in the terms of the task.

1. List the candidate variables: the user's, the cases' groups and answers, and the token at each slot.
2. Record each unit's activation, with the margin's gradient, at every slot of every case.
3. Find where the unit acts: the few slots at which its variation between cases × that gradient is largest.
4. Guess what it follows. For each candidate, and for pairs of the best, a table holds the unit's mean activation for
   every value. The guess is the table that best predicts one set of related cases from the others.
5. See whether the guess holds: its table must predict the held-out cases, and do so better than shuffles.
6. Test it by interchange (Geiger et al., 2021, arXiv 2106.02997). On held-out cases, give the unit the table's entry
   for another value, and see whether the answer moves as that value would move it.

Steps 3 and 4 use only the known cases, which are those that are not held out.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from workbench import Case, Head, HypothesisComparison, Model, Split, WorkbenchError
from workbench.studies.circuits.explanations import LEVEL, Explanation, Explanations
from workbench.toolkit import (
    Batch,
    Cases,
    Kind,
    MarginTask,
    Slots,
    TokenLayout,
    Unit,
    answers_text,
    as_split,
    batch_gradients,
    by_site,
    check_model,
    check_positions,
    check_seed,
    check_units,
    common_prefix,
    describe_slot,
    hooked,
    is_continuous,
    node_slots,
    progress,
    read_variable,
    runner,
    set_numbers,
    to_numpy,
)

MAX_VALUES, BINS = 12, 6  # a quantity with more values is cut into so many bins
MAX_ENTRIES = 200_000_000  # of the activations that are kept
MAX_SLOTS, MIN_SHARE = 4, 0.25  # a unit acts at its strongest few slots, down to this part of the strongest
MIN_CASES = 3  # that have a slot, among the known and among the held-out ones
PRIOR = 0.5  # each entry of a table is drawn toward the mean, as if by this many more cases
PAIRED = 8  # the best single variables, of which every pair is tried
PAIR_COST = 0.1  # of R², which a pair of variables must gain over the best single one
SHUFFLES = 499
MIN_SETS = 10  # of related held-out cases; with fewer, almost nothing can pass
INTERCHANGED_CASES = 64
ROUNDING = 1e-4  # a smaller change in a margin counts as none


class _SplitRows(NamedTuple):
    known: np.ndarray
    held_out: np.ndarray
    sets: np.ndarray  # [case], the number of its set of related cases


def explain(
    model: Model,
    cases: Cases | Split,
    units: Unit | Iterable[Unit],
    *,
    variables: Mapping[str, str | Callable[[Case], Any] | Iterable[Any]] | None = None,
    metric: Callable[[Tensor, Case], Tensor] | None = None,
    hypotheses: HypothesisComparison | None = None,
    seed: int = 0,
) -> Explanations:
    """For each unit, finds the variable of the cases that its activation follows at a position where it acts. It
    returns these guesses, with their tests, as `Explanations`.

        wb.explain(model, cases, found.units, variables={"plural": lambda case: case.correct == "are"})

    The candidates are the cases' groups, answers and tokens, your `variables` (functions of a case, or lists), and
    pairs of these. The best is scored on held-out cases against shuffles, and then tested by interchange.
    `hypotheses`, a result of `wb.compare_hypotheses`, gives each unit its share in the winner's variable.
    """
    check_model(model)
    units = list(dict.fromkeys(check_units(model, units)))
    if not units:
        raise WorkbenchError(
            "There are no units to explain. Give some, such as a circuit's units or a repair's neurons."
        )
    if not isinstance(variables, Mapping | None):
        raise WorkbenchError(f"variables must map names to functions of a case, or to lists, not {variables!r:.80}.")
    if not isinstance(hypotheses, HypothesisComparison | None):
        raise WorkbenchError(f"hypotheses must be a result of wb.compare_hypotheses, not {hypotheses!r:.80}.")
    all_cases, (search, validation, held_out) = as_split(cases, check_seed(seed))
    split = _SplitRows(np.array(search + validation), np.array(held_out), set_numbers(all_cases))
    columns = {}
    for name, variable in (variables or {}).items():
        columns[str(name)] = read_variable(repr(name), variable, all_cases)
    task = MarginTask(model, all_cases, metric)
    check_positions(task, range(len(task)), "An explanation needs")
    slots = Slots(task.sequences)
    tokens = slots.texts(model)
    rng = np.random.default_rng(seed)

    # 1 and 2. The candidates and the activations
    candidates = _list_candidates(task, slots, tokens, columns, split)
    recording = _record(task, slots, units)

    # 3 to 5. Each unit's guess, and whether it holds
    explanations = {}
    claims = []
    with progress("Explaining", len(units), "unit") as bar:
        for unit, record in recording.by_unit.items():
            claim = _guess(unit, record, candidates, split)
            if claim is None:
                explanations[unit] = _explain_constant(unit, record, tokens, split)
            else:
                explanations[unit] = _score_claim(claim, tokens, split, rng)
                if explanations[unit].holds:
                    claims.append(claim)
            bar.update()

    # 6. Interchange
    for unit, verdict in _interchange(task, slots, recording, claims, split, rng).items():
        explanations[unit] = replace(explanations[unit], carries=verdict.carries, p_value=verdict.p_value)

    enough_cases = len(set(split.sets[split.held_out])) >= MIN_SETS
    entries = []
    for unit, explanation in explanations.items():
        role = hypotheses.share_of(unit) if hypotheses else None
        entries.append(replace(explanation, enough_cases=enough_cases, role=role))
    return Explanations(entries, tokens, n_held_out=len(held_out))


# Step 1: the candidates


class CodedVariable(NamedTuple):
    """A variable whose values are numbered."""

    name: str
    codes: np.ndarray  # [case], an index into `levels`
    levels: list[str]  # the values in words
    first_slot: int = 0  # no earlier slot can respond to it


def code_variable(name: str, values: Sequence[Any], known: Iterable[int] = ()) -> CodedVariable:
    """Numbers the distinct values. A quantity with many is cut at the quantiles of the `known` rows."""
    if is_continuous(values) and len(set(values)) > MAX_VALUES:
        inner_quantiles = np.linspace(0, 1, BINS + 1)[1:-1]
        cuts = np.unique(np.quantile([values[row] for row in known], inner_quantiles))
        levels = [f"below {cuts[0]:.3g}"] + [f"from {cut:.3g}" for cut in cuts]
        return CodedVariable(name, np.digitize(values, cuts), levels)
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))  # numbers come before text
    code_of = {value: code for code, value in enumerate(distinct)}
    return CodedVariable(name, np.array([code_of[value] for value in values]), [str(value) for value in distinct])


def _list_candidates(
    task: MarginTask, slots: Slots, tokens: list[str], user_columns: dict[str, list[Any]], split: _SplitRows
) -> list[CodedVariable]:
    """Those that vary between cases. A tie goes to the earlier one, so the user's come first."""
    columns = dict(user_columns)
    for name, values in _case_columns(task).items():
        columns.setdefault(name, values)
    candidates = [code_variable(name, values, split.known) for name, values in columns.items()]

    for slot, ids in enumerate(slots.tokens().T.tolist()):
        distinct = sorted(set(ids) - {-1})
        labels = dict(zip(distinct, task.model.encoder.token_labels(distinct), strict=True))
        values = [repr(labels[token]) if token in labels else "none" for token in ids]
        candidates.append(code_variable(describe_slot(tokens, slot), values)._replace(first_slot=slot))
    return [candidate for candidate in candidates if len(candidate.levels) > 1]


def _case_columns(task: MarginTask) -> dict[str, list[Any]]:
    """The cases' own fields, and the tokens at which their answers part."""

    def next_token(answers: Sequence[tuple[int, ...]]) -> str:
        ids = answers[0][:1] if answers else ()
        return repr("".join(task.model.encoder.token_labels(ids)))

    return {
        "the group": [case.group or "" for case in task.cases],
        "the correct answer": [answers_text(case.correct) for case in task.cases],
        "the wrong answer": [answers_text(case.wrong) for case in task.cases],
        "the correct answer's next token": [next_token(case.correct) for case in task.tokenized],
        "the wrong answer's next token": [next_token(case.wrong) for case in task.tokenized],
    }


# Step 2: the activations


class _UnitRecord(NamedTuple):
    """[case, slot, dimension] for one unit. NaN is a slot that a case lacks."""

    activations: np.ndarray
    slopes: np.ndarray  # the margin's gradient

    @property
    def has_slot(self) -> np.ndarray:
        """[case, slot]"""
        return np.asarray(np.isfinite(self.activations[:, :, 0]))


class _TaskRecord(NamedTuple):
    by_unit: dict[Unit, _UnitRecord]
    final_states: np.ndarray  # [case, width]: what the output head reads
    final_slopes: np.ndarray  # the margin's gradient there


def _record(task: MarginTask, slots: Slots, units: list[Unit]) -> _TaskRecord:
    """Tokens that all cases start with are left out, as nothing there depends on the case."""
    model = task.model
    shapes = {unit: (len(task), len(slots), _count_dimensions(model, unit)) for unit in units}
    if sum(math.prod(shape) for shape in shapes.values()) > MAX_ENTRIES:
        raise WorkbenchError(
            "These units' activations on all tokens would take over 1.6 GB. Give fewer units or cases."
        )
    by_unit = {}
    for unit, shape in shapes.items():
        by_unit[unit] = _UnitRecord(np.full(shape, np.nan, np.float32), np.full(shape, np.nan, np.float32))
    sites = list(by_site(units))

    def record_batch(batch: Batch) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Fills in the units' records, which are too large to copy. Gives each row's final state and its slope."""
        gradients = batch_gradients(model, batch, sites, task.objective)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            row_slots = slots.by_row[row][batch.cached :]
            for unit, record in by_unit.items():
                activations = gradients.activations[unit.site][nodes, unit.index]
                slopes = gradients.slopes[unit.site][nodes, unit.index]
                record.activations[row, row_slots] = to_numpy(activations).reshape(len(nodes), -1)
                record.slopes[row, row_slots] = to_numpy(slopes).reshape(len(nodes), -1)
        with torch.enable_grad():
            states = gradients.hidden.requires_grad_()
            (state_slopes,) = torch.autograd.grad(task.objective(batch, states).sum(), states)
        return zip(to_numpy(states[batch.last]), to_numpy(state_slopes[batch.last]), strict=True)

    cached = common_prefix(task.sequences)
    finals = runner.collect(model, task.sequences, record_batch, share="prefix", cache=cached, label="Recording")
    return _TaskRecord(
        by_unit,
        final_states=np.stack([state for state, _ in finals]),
        final_slopes=np.stack([slope for _, slope in finals]),
    )


def _count_dimensions(model: Model, unit: Unit) -> int:
    if not isinstance(unit, Head):
        return 1
    shape = model.structure.sites[unit.layer][Kind.HEADS].shape or ()  # [head, d_head]
    return math.prod(shape[1:])


# Steps 3 and 4: where a unit acts, and what it follows there


class _Claim(NamedTuple):
    """That a unit follows a variable at a slot."""

    unit: Unit
    slot: int
    share: float  # the slot's part of the unit's influence
    variable: CodedVariable
    table: np.ndarray  # [level, dimension]
    activations: np.ndarray  # [case, dimension] at that slot, NaN where a case lacks it
    slopes: np.ndarray

    def with_slot(self, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that have the slot."""
        return np.asarray(rows[np.isfinite(self.activations[rows, 0])])


def _guess(unit: Unit, record: _UnitRecord, candidates: list[CodedVariable], split: _SplitRows) -> _Claim | None:
    """The best claim over the slots where a unit acts. There is none if it does not vary at any of them."""
    influence = _influence_by_slot(record, split)
    best_claim = None
    best_merit = -math.inf
    for slot in np.argsort(-influence, kind="stable")[:MAX_SLOTS].tolist():
        acts = influence[slot] > 0 and influence[slot] >= MIN_SHARE * influence.max()
        possible = [candidate for candidate in candidates if candidate.first_slot <= slot]
        if not acts or not possible:
            continue
        activations = record.activations[:, slot]
        rows = split.known[record.has_slot[split.known, slot]]
        merit, variable = best_variable(possible, activations, rows, split.sets)
        if merit > best_merit:
            best_merit = merit
            best_claim = _Claim(
                unit=unit,
                slot=slot,
                share=float(influence[slot] / influence.sum()),
                variable=variable,
                table=fit_table(variable, activations, rows),
                activations=activations,
                slopes=record.slopes[:, slot],
            )
    return best_claim


def _influence_by_slot(record: _UnitRecord, split: _SplitRows) -> np.ndarray:
    """[slot]: the size of (activation − its mean) × gradient, summed over the known cases.

    The mean is taken away because what is the same in every case explains none of them.
    """
    has_slot = record.has_slot[split.known]
    activations = np.nan_to_num(record.activations[split.known])
    slopes = np.nan_to_num(record.slopes[split.known])
    n_known = has_slot.sum(0)
    n_held_out = record.has_slot[split.held_out].sum(0)
    mean = activations.sum(0) / n_known.clip(1)[:, None]
    deviations = (activations - mean) * has_slot[:, :, None]

    influence = np.abs((deviations * slopes).sum(2)).sum(0)
    varies = np.abs(deviations).max((0, 2)) > 1e-4 * np.abs(mean).max(1)  # by more than rounding
    is_common = np.minimum(n_known, n_held_out) >= MIN_CASES
    return np.where(varies & is_common, influence, 0.0)


def best_variable(
    variables: Sequence[CodedVariable], values: np.ndarray, rows: np.ndarray, sets: np.ndarray
) -> tuple[float, CodedVariable]:
    """The variable or pair whose table best predicts some rows of [case, dimension] values, after its merit."""
    centred = values[rows] - values[rows].mean(0)

    def merit_of(variable: CodedVariable) -> float:
        return _cross_validated_score(variable.codes[rows], len(variable.levels), centred, sets[rows])

    ranked = [(merit_of(variable), variable) for variable in variables]
    ranked.sort(key=lambda entry: -entry[0])
    best_merit, best = ranked[0]
    for first, second in combinations([variable for _, variable in ranked[:PAIRED]], 2):
        pair = _pair_variables(first, second)
        merit = merit_of(pair) - PAIR_COST
        if merit > best_merit:
            best_merit, best = merit, pair
    return best_merit, best


def _pair_variables(first: CodedVariable, second: CodedVariable) -> CodedVariable:
    pairs, codes = np.unique(np.stack([first.codes, second.codes], 1), axis=0, return_inverse=True)
    levels = [f"{first.levels[first_code]} and {second.levels[second_code]}" for first_code, second_code in pairs]
    return CodedVariable(f"{first.name} with {second.name}", codes.ravel(), levels)


def _cross_validated_score(codes: np.ndarray, n_levels: int, centred: np.ndarray, sets: np.ndarray) -> float:
    """The R² when each case is predicted by the table of all cases outside its own set."""
    _, cells = np.unique(sets * n_levels + codes, return_inverse=True)  # a cell is one level within one set
    level_sums, level_counts = _sums_and_counts(codes, centred, n_levels)
    cell_sums, cell_counts = _sums_and_counts(cells, centred, len(codes))
    outside_sums = level_sums[codes] - cell_sums[cells]
    outside_counts = level_counts[codes] - cell_counts[cells]
    return r_squared(outside_sums / (outside_counts + PRIOR), centred)


def fit_table(variable: CodedVariable, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[level, dimension], from some rows of [case, dimension]. A level that they lack gets their mean."""
    mean = values[rows].mean(0)
    sums, counts = _sums_and_counts(variable.codes[rows], values[rows] - mean, len(variable.levels))
    return np.asarray(mean + sums / (counts + PRIOR))


def _sums_and_counts(codes: np.ndarray, values: np.ndarray, n_codes: int) -> tuple[np.ndarray, np.ndarray]:
    """[code, dimension] and [code, 1]"""
    sums = np.zeros((n_codes, values.shape[1]))
    np.add.at(sums, codes, values)
    return sums, np.bincount(codes, minlength=n_codes)[:, None]


def r_squared(predicted: np.ndarray, values: np.ndarray) -> float:
    spread = np.square(values - values.mean(0)).sum()
    if spread == 0:
        return 0.0
    return float(1 - np.square(values - predicted).sum() / spread)


def _explain_constant(unit: Unit, record: _UnitRecord, tokens: list[str], split: _SplitRows) -> Explanation:
    """A unit that does not vary is placed where activation × gradient is largest, and in a tie at the later slot."""
    products = np.nan_to_num(record.activations[split.known]) * np.nan_to_num(record.slopes[split.known])
    sizes = np.abs(products.sum(2)).sum(0)
    slot = int(np.flatnonzero(sizes == sizes.max())[-1])
    where = describe_slot(tokens, slot)
    return Explanation(unit, position=slot, where=where, share=0.0, variable=None, table={}, score=0.0, control=0.0)


# Step 5: whether the guess holds


def _score_claim(claim: _Claim, tokens: list[str], split: _SplitRows, rng: np.random.Generator) -> Explanation:
    rows = claim.with_slot(split.held_out)
    actual = claim.activations[rows]
    predicted = claim.table[claim.variable.codes[rows]]
    shuffled_scores = [r_squared(rng.permutation(predicted), actual) for _ in range(SHUFFLES)]
    return Explanation(
        unit=claim.unit,
        position=claim.slot,
        where=describe_slot(tokens, claim.slot),
        share=claim.share,
        variable=claim.variable.name,
        table=_readable_table(claim, split),
        score=r_squared(predicted, actual),
        control=float(np.quantile(shuffled_scores, 1 - LEVEL)),
    )


def _readable_table(claim: _Claim, split: _SplitRows) -> dict[str, float]:
    """One number for each level that the known cases have. A head's entries are read along their main direction."""
    codes = np.unique(claim.variable.codes[claim.with_slot(split.known)])
    entries = claim.table[codes]
    direction = np.ones(1)
    if entries.shape[1] > 1:
        direction = np.linalg.svd(entries - entries.mean(0), full_matrices=False).Vh[0]
    return {claim.variable.levels[code]: float(claim.table[code] @ direction) for code in codes}


# Step 6: interchange


class _InterchangeVerdict(NamedTuple):
    carries: float  # the slope of the measured changes on the predicted ones
    p_value: float  # that they went the predicted way by chance


def _interchange(
    task: MarginTask,
    slots: Slots,
    recording: _TaskRecord,
    claims: list[_Claim],
    split: _SplitRows,
    rng: np.random.Generator,
) -> dict[Unit, _InterchangeVerdict]:
    if not claims:
        return {}
    rows = np.sort(rng.permutation(split.held_out)[:INTERCHANGED_CASES])
    other_codes = [_draw_other_codes(claim, split, rng) for claim in claims]
    measured = _measure_interchanges(task, slots, claims, other_codes, rows)
    verdicts = {}
    for claim, codes, changes in zip(claims, other_codes, measured, strict=True):
        verdicts[claim.unit] = _judge_interchange(claim, codes, changes, rows, recording, split)
    return verdicts


def _draw_other_codes(claim: _Claim, split: _SplitRows, rng: np.random.Generator) -> np.ndarray:
    """[case]: the value of a random known case that differs from it."""
    known_codes = claim.variable.codes[claim.with_slot(split.known)]
    drawn = []
    for code in claim.variable.codes:
        differing = known_codes[known_codes != code]
        drawn.append(rng.choice(differing) if len(differing) else code)
    return np.array(drawn)


def _measure_interchanges(
    task: MarginTask, slots: Slots, claims: list[_Claim], other_codes: list[np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """[claim, row]: the change in the margin when the unit takes its table's entry for the other value."""
    model = task.model
    tested = task.subset(rows.tolist())
    tested_slots = [slots.by_row[row] for row in rows]

    def measure_batch(batch: Batch) -> np.ndarray:
        with runner.saving_streams(model, {claim.unit.layer for claim in claims}) as streams:
            before = np.array(tested.run(batch))
        slot_of_node = node_slots(batch, tested_slots, beyond=-1)
        case_of_node = torch.full_like(slot_of_node, -1)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            case_of_node[nodes] = int(rows[row])

        changes = []
        for claim, codes in zip(claims, other_codes, strict=True):
            nodes = (slot_of_node == claim.slot).nonzero()[:, 0]
            entries = torch.tensor(claim.table[codes[case_of_node[nodes].numpy()]])
            with hooked(model, {claim.unit.site: partial(_set_unit, claim.unit.index, nodes, entries)}):
                changes.append(tested.run(batch, resume=streams[claim.unit.layer]) - before)
            bar.update(len(batch.rows))
        return np.column_stack(changes)  # [row, claim]

    cached = common_prefix(task.sequences)
    with progress("Interchanging", len(claims) * len(rows), "pass") as bar:
        return np.column_stack(runner.collect(model, tested.sequences, measure_batch, share="prefix", cache=cached))


def _set_unit(index: int, nodes: Tensor, entries: Tensor, value: Tensor, layout: TokenLayout) -> Tensor:
    by_node = value.flatten(0, 1).clone()
    by_node[nodes, index] = entries.to(value.dtype).to(value.device).view(len(nodes), *value.shape[3:])
    return by_node.view_as(value)


def _judge_interchange(
    claim: _Claim,
    other_codes: np.ndarray,
    measured: np.ndarray,
    rows: np.ndarray,
    recording: _TaskRecord,
    split: _SplitRows,
) -> _InterchangeVerdict:
    """Compares the changes that were measured on some rows with a prediction that comes from the known cases alone."""
    # The mean final state for each value says how a case's margin would change if the variable really had the other.
    mean_states = fit_table(claim.variable, recording.final_states, split.known)
    state_changes = mean_states[other_codes] - mean_states[claim.variable.codes]
    predicted = (state_changes * recording.final_slopes).sum(1)
    # The unit's gradient says whether it carries that change (+1) or opposes it (−1).
    through_unit = ((claim.table[other_codes] - claim.activations) * claim.slopes).sum(1)
    sign = np.sign(np.nansum((through_unit * predicted)[split.known]))

    has_slot = np.isfinite(through_unit[rows])
    measured = np.where(np.abs(measured) < ROUNDING, 0, measured)[has_slot]
    predicted = predicted[rows][has_slot]
    agreement = np.bincount(split.sets[rows][has_slot], sign * measured * predicted)  # by set of related cases
    p_value = 1.0
    if agreement.any():
        p_value = float(stats.wilcoxon(agreement[agreement != 0], alternative="greater").pvalue)
    return _InterchangeVerdict(carries=float(measured @ predicted / max(predicted @ predicted, 1e-30)), p_value=p_value)
