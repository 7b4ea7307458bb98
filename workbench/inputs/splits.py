"""Splitting cases so that nothing related stands on both sides."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from workbench.inputs.cases import Case, Prompt, case_text, locate, prompt_key
from workbench.inputs.reading import Cases, read_cases
from workbench.support.errors import WorkbenchError, check_number, check_seed

MIN_RELATED_SETS = 3  # in each split; an interval from fewer says nothing


class Split(NamedTuple):
    """Three lists of cases, with no related cases across them. `wb.diagnose` takes one."""

    search: list[Case]
    validation: list[Case]
    held_out: list[Case]


def _loose_key(prompt: Prompt) -> str:
    """Prompts that differ only in spaces at their ends, or in how accents are encoded, can have the same tokens."""
    turns = [{"content": prompt}] if isinstance(prompt, str) else prompt
    return prompt_key([turn | {"content": normalize("NFC", turn["content"]).strip()} for turn in turns])


def _case_key(case: Case) -> str:
    return _loose_key("\n".join(sorted(case.rights + case.wrongs)) if case.is_sentences else case.prompt)


def related_sets(cases: Sequence[Case]) -> list[list[int]]:
    """Rows that belong together: they share a `related` value or a prompt, or one is the other's counterfactual."""
    keys = [_case_key(case) for case in cases]
    linked = DisjointSet(keys)
    prompts = set(keys)
    first: dict[str, str] = {}
    for key, case in zip(keys, cases, strict=True):
        if case.related is not None:
            linked.merge(key, first.setdefault(case.related, key))
        if case.counterfactual is not None and _loose_key(case.counterfactual) in prompts:
            linked.merge(key, _loose_key(case.counterfactual))
    rows: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(linked[key], []).append(row)
    return list(rows.values())


def set_numbers(cases: Sequence[Case]) -> np.ndarray:
    """The number of each case's related set."""
    numbers = np.empty(len(cases), dtype=int)
    for number, rows in enumerate(related_sets(cases)):
        numbers[rows] = number
    return numbers


def split_cases(cases: Cases, *, shares: Sequence[float] = (0.4, 0.2, 0.4), seed: int = 0) -> Split:
    """Search, validation and held-out cases in about the given shares, with the groups spread evenly."""
    cases = read_cases(cases)
    shares = [check_number("Each share", share) for share in shares] if isinstance(shares, Iterable) else [shares]
    if len(shares) != 3 or min(shares) <= 0 or abs(sum(shares) - 1) > 1e-6:
        raise WorkbenchError(f"shares must be three positive numbers that sum to 1, not {shares!r}.")
    return Split(*([cases[row] for row in rows] for rows in _split_rows(cases, shares, seed)))


def _split_rows(cases: Sequence[Case], shares: Sequence[float], seed: int) -> list[list[int]]:
    parts, counts = _deal(cases, shares, seed)
    if min(counts) < MIN_RELATED_SETS:
        raise WorkbenchError(
            f"Too few cases to split: {len(cases)} cases form {sum(counts)} unrelated sets, which gives {counts[0]} to "
            f"search, {counts[1]} to validation and {counts[2]} to held-out. Each needs at least {MIN_RELATED_SETS}. "
            "Add unrelated cases; a few hundred give useful intervals."
        )
    return parts


def as_split(cases: Cases | Split, seed: int) -> tuple[list[Case], list[list[int]]]:
    """The cases in the order given, and the rows of the search, validation and held-out ones."""
    if isinstance(cases, Split):
        check_disjoint(split := Split(*map(read_cases, cases)))
        if (
            min(len(related_sets(part)) for part in (split.search + split.validation, split.held_out))
            < MIN_RELATED_SETS
        ):
            raise WorkbenchError(
                f"A split needs at least {MIN_RELATED_SETS} unrelated cases held out, and as many others. Add more."
            )
        listed, rows = [case for part in split for case in part], count()
        return listed, [[next(rows) for _ in part] for part in split]
    listed = read_cases(cases)
    return listed, _split_rows(listed, (0.4, 0.2, 0.4), seed)


def split_kept(keep: Cases, searched: Sequence[Case], seed: int) -> tuple[list[Case], list[Case]]:
    """Cases that must not get worse, in two halves: one guards a search, and the other tests its result."""
    keep, taken = read_cases(keep), set(map(_case_key, searched))
    for row, case in enumerate(keep):
        if _case_key(case) in taken:
            raise WorkbenchError(
                f"{locate(case, row)}: this case of keep is also among the cases to repair. Leave it in only one."
            )
    (guard, test), counts = _deal(keep, (0.5, 0.5), seed)
    if min(counts) < MIN_RELATED_SETS:
        raise WorkbenchError(
            f"keep has {sum(counts)} unrelated cases, and needs {2 * MIN_RELATED_SETS}: half guard the search, and "
            "half test its result. A hundred or more can show a small loss."
        )
    return [keep[row] for row in guard], [keep[row] for row in test]


def _deal(cases: Sequence[Case], shares: Sequence[float], seed: int) -> tuple[list[list[int]], list[int]]:
    """The rows of each part, and how many related sets it has."""
    units = related_sets(cases)
    random.Random(check_seed(seed)).shuffle(units)
    kinds = {rows[0]: tuple(sorted({cases[row].group or "" for row in rows})) for rows in units}
    sizes = Counter(kinds.values())
    # Groups too small to spread stay shuffled: in order, every seed would hold out the same ones.
    units.sort(key=lambda rows: kinds[rows[0]] if sizes[kinds[rows[0]]] >= 5 else ())
    # Dealing in group order, always to the split that is furthest behind its share, stratifies the splits.
    parts: list[list[int]] = [[] for _ in shares]
    counts = [0] * len(shares)
    for rows in units:
        behind = min(range(len(shares)), key=lambda part: (len(parts[part]) + len(rows) / 2) / shares[part])
        parts[behind] += rows
        counts[behind] += 1
    return list(map(sorted, parts)), counts


def check_disjoint(split: Split) -> None:
    """For a split that a user has edited."""
    cases = [case for part in split for case in part]
    parts = [name for name, part in split._asdict().items() for _ in part]
    for rows in related_sets(cases):
        if len(found := sorted({parts[row] for row in rows})) > 1:
            shown = case_text(cases[rows[0]])
            raise WorkbenchError(
                f"The prompt {shown!r:.80} or a related one stands in both {found[0]} and "
                f"{found[1]}, which would flatter the repair. Keep related cases in one split."
            )
