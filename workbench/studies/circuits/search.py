"""`wb.circuit`: finding a small part of a model that produces a behaviour when everything else is replaced.

1. Split the cases. Give each a reference, which is what a replaced component takes: the values on its counterfactual,
   or else the means over the known cases. The held-out cases choose nothing.
2. Measure the gap between the whole model and the empty circuit, and note what makes that gap doubtful.
3. Rank the components by integrated gradients. For edges, that is EAP-IG (Hanna et al., 2024, arXiv 2403.17806).
4. Refine the order by training, so that its leaders match the whole model case by case.
5. Test the leaders by real interventions on the held-out cases, at several sizes and against a random circuit.
   Faithfulness is (circuit − empty) / (full − empty), as in MIB (arXiv 2504.13151).
6. Estimate where each part acts and what passes between the parts, for the graph.

`masks.py` runs the model with components replaced, and `links.py` does the last step.
"""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from workbench import Case, Model, Split, WorkbenchError
from workbench.studies.circuits.circuits import Circuit, FaithfulnessPoint
from workbench.studies.circuits.links import link_edges, link_ends, link_units
from workbench.studies.circuits.masks import Contrast, EdgeMask, Masked, Reference, UnitMask
from workbench.toolkit import (
    MIN_RELATED_SETS,
    Batch,
    Cases,
    Kind,
    MarginTask,
    UnitIndex,
    as_split,
    check_choices,
    check_count,
    check_finite,
    check_gradients,
    check_model,
    check_positions,
    check_seed,
    counterfactual,
    locate,
    progress,
    prompt_text,
    set_numbers,
    site_name,
    source_name,
)

UNITS = ("neurons", "heads", "experts", "features", "edges")
MAX_SIZE = 4096
SMALL_GAP = 0.05  # of the margin
RANKING_CASES = 256  # the most cases of step 3
LINKING_CASES = 8  # and of step 6

CANDIDATES = 32  # times the size; training leaves all other components outside
STEP_CASES = 8
RATE, SOFTNESS = 0.1, 0.5  # in units of log rank

CURVE_SIZES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)  # times the size
RESAMPLES = 2000
_UNMEASURED = "Faithfulness cannot be measured"


def circuit(
    model: Model,
    cases: Cases | Split,
    *,
    units: str | Sequence[str] | None = None,
    size: int = 128,
    steps: int = 96,
    metric: Callable[[Tensor, Case], Tensor] | None = None,
    seed: int = 0,
) -> Circuit:
    """Finds `size` units that carry the cases' margin (or `metric`), and returns them as a `Circuit` that has been
    tested on held-out cases.

        found = wb.circuit(model, cases, units="neurons", size=128)
        print(found.faithfulness, found.units[:5], found.edges[:5])

    Outside the circuit, units take their values on each case's counterfactual, or their means if it has none. `units`
    is any of "neurons", "heads", "experts" and "features"; by default all that the model has. With "edges", the circuit
    is `size` edges among heads and MLPs. Gradients rank them, and `steps` steps of training refine that order.

    Pairs of unequal length are left out, with a warning. In a mixture of experts, include "experts" so that the routing
    is replaced too.
    """
    check_model(model)
    check_gradients(model.hf)
    size = check_count("size", size)
    steps = check_count("steps", steps, 0)
    seed = check_seed(seed)

    # 1. The cases and their references
    all_cases, (search_rows, validation_rows, held_out_rows) = as_split(cases, seed)
    task = MarginTask(model, all_cases, metric)
    check_positions(task, [row for row, case in enumerate(all_cases) if case.counterfactual is None], "Means need")
    usable = _usable_rows(task, search_rows + validation_rows, held_out_rows)
    contrast = Contrast(task.subset(usable.known + usable.held_out))
    kinds, masked = _choose_components(model, units)
    _check_size(size, len(masked), kinds)
    embedding_site = site_name(0, Kind.RESID_PRE) if Kind.RESID_PRE in model.structure.sites[0] else None
    sites = list(masked.sites)
    if embedding_site and embedding_site not in sites:
        sites.append(embedding_site)
    n_known = len(usable.known)
    shuffled = random.Random(seed).sample(range(n_known), n_known)  # so that its first few rows are a fair sample
    contrast.prepare(sites, shuffled)
    known = contrast.subset(shuffled)
    held_out = contrast.subset(range(n_known, len(contrast.task)))

    # 2. The gap
    full, empty = _measure(masked, held_out, [torch.ones(len(masked)), torch.zeros(len(masked))], "Measuring the gap")
    notes = doubts(all_cases, usable.held_out, full, empty, metric is None)
    has_clear_gap = not any(note.startswith(_UNMEASURED) for note in notes)
    if "neurons" in kinds and "experts" not in kinds and any(layer.experts for layer in model.layers):
        notes.append(
            "Routing ran freely, so a neuron whose expert did not run on the counterfactual was replaced by 0."
        )

    # 3 and 4. The order
    scores = mean_scores(masked, contrast.subset(shuffled[:RANKING_CASES]))
    order = scores.abs().argsort(descending=True, stable=True)
    if steps and size < len(masked):
        order = _learn_order(masked, known, order, size, steps, seed)

    # 5. The test
    sizes = sorted({_clipped_size(size * factor, len(masked)) for factor in CURVE_SIZES})
    interventions = _intervene(masked, held_out, order, sizes, seed)
    if has_clear_gap:
        curve = _faithfulness_curve(interventions, full, empty, set_numbers(held_out.task.cases), seed)
    else:
        curve = [FaithfulnessPoint.unmeasured(curve_size) for curve_size in sizes]
    point = curve[sizes.index(size)]
    if size < len(masked) and abs(point.random - 1) <= abs(point.faithfulness - 1) + 0.1:
        notes.append("A random circuit does about as well. Try counterfactuals that differ less from their prompts.")

    # 6. The graph
    sample = contrast.subset(shuffled[:LINKING_CASES])
    chosen = order[:size].tolist()
    if isinstance(masked, UnitMask):
        nodes, edges = link_units(masked, sample, chosen, scores, embedding_site)
    else:
        nodes, edges = link_edges(masked, sample, chosen, scores)
    nodes += link_ends(known, edges, gap=float((full - empty).mean()))

    return Circuit(
        model=source_name(model),
        kinds=kinds,
        size=size,
        nodes=nodes,
        edges=edges,
        tokens=contrast.tokens,
        curve=curve,
        prompts=[prompt_text(case.prompt) or case.rights[0] for case in held_out.task.cases],
        full=full,
        empty=empty,
        alone=interventions[size].alone,
        n_means=contrast.is_paired.count(False),
        n_searched=n_known,
        notes=notes + usable.notes,
    )


# Step 1: the cases and the components


class _UsableRows(NamedTuple):
    known: list[int]
    held_out: list[int]
    notes: list[str]  # on those that were left out


def _usable_rows(task: MarginTask, known: list[int], held_out: list[int]) -> _UsableRows:
    """Leaves out the rows whose counterfactual is not as long as their prompt. If too few remain, it is an error."""
    unequal = []
    for row, case in enumerate(task.cases):
        if case.counterfactual is None:
            continue
        if len(counterfactual(task, row, any_length=True).ids) != len(task.sequences[row].ids):
            unequal.append(row)
    known = sorted(set(known).difference(unequal))
    held_out = sorted(set(held_out).difference(unequal))
    if not unequal:
        return _UsableRows(known, held_out, notes=[])

    first = unequal[0]
    fewest_sets = min(len(set(set_numbers(task.subset(rows).cases))) for rows in (known, held_out))
    if 2 * len(unequal) > len(task) or fewest_sets < MIN_RELATED_SETS:
        counterfactual(task, first)  # raises, and names both lengths
    note = (
        f"{len(unequal)} of {len(task)} cases are left out, because their counterfactual has another number of tokens. "
        f"The first is {locate(task.cases[first], first)}."
    )
    warnings.warn(note, stacklevel=3)
    return _UsableRows(known, held_out, notes=[note])


def _choose_components(model: Model, units: str | Sequence[str] | None) -> tuple[list[str], UnitMask | EdgeMask]:
    """The names of the kinds of component, and the model with a mask over them."""
    sites = model.sites

    def is_present(site_kind: str) -> bool:
        return any(site.endswith(f".{site_kind}") for site in sites)

    possible_features = [f"{site_kind}.{Kind.FEATURES}" for site_kind in Kind.TRACED]
    site_kinds = {
        "neurons": [Kind.NEURONS],
        "heads": [Kind.HEADS],
        "experts": [Kind.EXPERTS],
        "features": list(filter(is_present, possible_features)),
    }
    if units is None:
        units = [kind for kind in site_kinds if any(map(is_present, site_kinds[kind]))] or ["neurons"]
    kinds = check_choices("units", units, UNITS)

    if "edges" in kinds:
        if len(kinds) > 1:
            raise WorkbenchError("A circuit of edges joins heads and MLPs. Give units='edges' alone.")
        return kinds, EdgeMask(model)
    if "features" in kinds and not site_kinds["features"]:
        raise WorkbenchError("No SAE is attached, so there are no features. Call wb.attach_sae first.")
    chosen = []
    for kind in kinds:
        chosen += site_kinds[kind]
    return kinds, UnitMask(UnitIndex(model, *chosen))


def _check_size(size: int, n_components: int, kinds: list[str]) -> None:
    if size > n_components:
        raise WorkbenchError(
            f"size is {size:,}, but the model has {n_components:,} {' and '.join(kinds)}. Ask for fewer."
        )
    if size > MAX_SIZE:
        raise WorkbenchError(f"size is {size:,}, but the limit is {MAX_SIZE:,}. Ask for fewer.")


def _clipped_size(size: float, largest: int) -> int:
    return min(max(round(size), 1), largest)


def _mask_keeping(masked: Masked, components: Tensor) -> Tensor:
    return torch.zeros(len(masked)).index_fill_(0, components, 1)


# Step 2: the gap


def _measure(masked: Masked, cases: Contrast, masks: list[Tensor], label: str) -> np.ndarray:
    """[mask, case]: the objective under each mask."""

    def measure_batch(batch: Batch, reference: Reference) -> np.ndarray:
        by_mask = [masked.values(cases.task, batch, reference, mask).tolist() for mask in masks]
        return np.column_stack(by_mask)  # [row, mask]

    return np.column_stack(cases.collect(measure_batch, label))


def doubts(cases: list[Case], rows: list[int], full: np.ndarray, empty: np.ndarray, is_margin: bool) -> list[str]:
    """What could make faithfulness on these rows mean less than it seems to. With no gap at all, it is an error."""
    gaps = full - empty
    mean_gap = gaps.mean()
    contrary = [row for row, gap in zip(rows, gaps, strict=True) if gap * mean_gap <= 0]
    example_row = contrary[0] if contrary else rows[0]
    example = locate(cases[example_row], example_row)
    fix = "Keep the cases that move one way, such as one group, and give counterfactuals that change the answer."
    if abs(mean_gap) <= 1e-4 * max(np.abs(gaps).mean(), np.abs(full).mean(), 1e-30):
        raise WorkbenchError(
            f"Replacing every component leaves the mean at {full.mean():+.3f}, so there is no behaviour for a circuit "
            f"to carry. The cases do not move, or move in opposite directions, as {example} shows. {fix}"
        )

    is_chance = _is_within_chance(gaps, set_numbers([cases[row] for row in rows]))
    is_small = is_margin and abs(mean_gap) < SMALL_GAP * np.abs(full).mean()
    if is_chance or is_small:
        verdict = "within chance" if is_chance else "hardly a change"
        return [
            f"{_UNMEASURED}: replacing every component moves the mean from {full.mean():+.2f} to "
            f"{empty.mean():+.2f}, which is {verdict} (see {example}). Check that the model can do the task, and that "
            f"there are enough cases. {fix}"
        ]

    notes = []
    if contrary:
        notes.append(
            f"In {len(contrary)} of {len(rows)} held-out cases, replacing every component does not move the answer the "
            f"way that it moves the others. The first is {example}."
        )
    accuracy = (full > 0).mean()
    if is_margin and accuracy < 0.6:
        first_error = rows[int(np.argmax(full <= 0))]
        notes.append(
            f"The model gets only {accuracy:.0%} of the held-out cases right, so the circuit does not explain a skill. "
            f"The first error is {locate(cases[first_error], first_error)}."
        )
    return notes


def _is_within_chance(gaps: np.ndarray, sets: np.ndarray) -> bool:
    """By a t-test at 1%, over the sets of related cases."""
    by_set = np.bincount(sets, gaps)
    standard_error = by_set.std(ddof=1) / np.sqrt(len(by_set))
    return bool(abs(by_set.mean()) < stats.t.ppf(0.995, len(by_set) - 1) * standard_error)


# Steps 3 and 4: the order of the components


def mean_scores(masked: Masked, cases: Contrast) -> Tensor:
    """[component]: an estimate of what each adds to the mean objective."""

    def score_batch(batch: Batch, reference: Reference) -> Tensor:
        with torch.enable_grad():
            return masked.scores(cases.task, batch, reference)

    return cases.total(score_batch, "Scoring the components") / len(cases.task)


def _learn_order(masked: Masked, cases: Contrast, order: Tensor, size: int, steps: int, seed: int) -> Tensor:
    """Each step keeps the k leaders, for a random k near `size`, and lowers each case's squared error.

    So overshooting costs as much as falling short. The forward pass uses the real circuit, and the gradient passes
    straight through to the components near its boundary.
    """
    rng = random.Random(seed)
    full = torch.tensor(cases.task.values(), dtype=torch.float32)
    candidates = order[: CANDIDATES * size]
    merits = -torch.arange(1.0, len(candidates) + 1).log()  # they start as −log rank
    optimiser = torch.optim.Adam([merits], RATE)

    with progress("Learning the circuit", steps, "step") as bar:
        for step in range(steps):
            rows = rng.sample(range(len(full)), min(STEP_CASES, len(full)))
            leaders = merits.topk(_clipped_size(size * 2 ** rng.uniform(-1, 1), len(candidates)))
            mask = _mask_keeping(masked, candidates[leaders.indices])
            slopes = check_finite(_error_slopes(masked, cases.subset(rows), mask, full[rows])[candidates])

            # This is the gradient of a soft mask. It is centred, as one component can enter only if another leaves.
            soft_mask = ((merits - leaders.values[-1]) / SOFTNESS).sigmoid()
            nearness = soft_mask * (1 - soft_mask)
            merits.grad = nearness * (slopes - (nearness * slopes).sum() / nearness.sum())
            optimiser.param_groups[0]["lr"] = RATE * math.cos(math.pi / 2 * step / steps)
            optimiser.step()
            bar.update()
    return torch.cat([candidates[merits.argsort(descending=True, stable=True)], order[len(candidates) :]])


def _error_slopes(masked: Masked, cases: Contrast, mask: Tensor, full: Tensor) -> Tensor:
    """[component]: the gradient, by the mask, of the cases' squared distances from their values in the whole model."""
    mask.requires_grad_()

    def differentiate(batch: Batch, reference: Reference) -> Tensor:
        with torch.enable_grad():
            errors = masked.values(cases.task, batch, reference, mask).cpu() - full[batch.rows]
            return torch.autograd.grad(errors.square().sum(), mask)[0]

    return cases.total(differentiate)


# Step 5: the test


class _Interventions(NamedTuple):
    """Each case's objective, for one size of circuit."""

    alone: np.ndarray  # with everything outside the circuit replaced
    without: np.ndarray  # with only the circuit replaced
    random: np.ndarray  # with everything outside a random circuit replaced


def _intervene(
    masked: Masked, cases: Contrast, order: Tensor, sizes: list[int], seed: int
) -> dict[int, _Interventions]:
    """The interventions for the leaders of each size."""
    random_order = _random_stand_ins(masked.groups, seed)[order]
    masks = []
    for size in sizes:
        alone = _mask_keeping(masked, order[:size])
        masks += [alone, 1 - alone, _mask_keeping(masked, random_order[:size])]
    values = _measure(masked, cases, masks, "Measuring the circuit").reshape(len(sizes), 3, -1)
    return {size: _Interventions(*by_mask) for size, by_mask in zip(sizes, values, strict=True)}


def _random_stand_ins(groups: Tensor, seed: int) -> Tensor:
    """[component]: a random permutation that keeps each component in its group."""
    shuffled = torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed % 2**63))
    shuffled_within_groups = shuffled[groups[shuffled].argsort(stable=True)]
    stand_ins = torch.empty_like(shuffled)
    stand_ins[groups.argsort(stable=True)] = shuffled_within_groups
    return stand_ins


def _faithfulness_curve(
    interventions: dict[int, _Interventions], full: np.ndarray, empty: np.ndarray, sets: np.ndarray, seed: int
) -> list[FaithfulnessPoint]:
    """A point for each size. Its interval comes from resampling the sets of related cases."""
    gap = (full - empty).mean()
    n_sets = sets.max() + 1
    resamples = np.random.default_rng(seed).integers(n_sets, size=(RESAMPLES, n_sets))

    def share_of_gap(values: np.ndarray) -> float:
        return float((values - empty).mean() / gap)

    def resampled_gains(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(sets, values - empty)[resamples].sum(1))

    resampled_gaps = resampled_gains(full)
    resampled_gaps[resampled_gaps == 0] = np.nan
    curve = []
    for size, values in interventions.items():
        low, high = np.nanquantile(resampled_gains(values.alone) / resampled_gaps, [0.025, 0.975]).tolist()
        point = FaithfulnessPoint(
            size=size,
            faithfulness=share_of_gap(values.alone),
            faithfulness_low=low,
            faithfulness_high=high,
            error=float(np.abs(values.alone - full).mean() / abs(gap)),
            completeness=share_of_gap(values.without),
            random=share_of_gap(values.random),
        )
        curve.append(point)
    return curve
