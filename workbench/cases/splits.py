"""Splitting cases so that nothing related stands on both sides."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from workbench.cases.case import Case, Prompt, SlotValues, case_text, locate, prompt_key
from workbench.cases.reading import Cases, read_cases
from workbench.support.errors import WorkbenchError, check_number, check_seed

MIN_RELATED_SETS = 3  # in each split; an interval from fewer says nothing
_SHARES = (0.4, 0.2, 0.4)
_FEWEST_TO_SPREAD = 5  # related sets of one group


class Split(NamedTuple):
    """Three lists of cases, with no related cases across them. `wb.diagnose` takes one.

    Attributes:
        search: The cases on which a repair is looked for.
        validation: The cases that choose among candidates.
        held_out: The cases that test the result.
    """

    search: list[Case]
    validation: list[Case]
    held_out: list[Case]


class _Part(NamedTuple):
    rows: list[int]
    n_sets: int  # of related cases


def _loose_key(prompt: Prompt) -> str:
    """Prompts that differ only in spaces at their ends, or in how accents are encoded, can have the same tokens."""
    turns = [{"content": prompt}] if isinstance(prompt, str) else prompt
    return prompt_key([turn | {"content": normalize("NFC", turn["content"]).strip()} for turn in turns])


def _case_key(case: Case) -> str:
    if case.is_sentences:
        return _loose_key("\n".join(sorted(case.rights + case.wrongs)))
    return _loose_key(case.prompt)


def related_sets(cases: Sequence[Case]) -> list[list[int]]:
    """Rows that belong together: they share a `related` value or a prompt, or one is the other's counterfactual.

    A template's counterfactuals do not link its cases, as they would chain all of them into one set.
    """
    keys = [_case_key(case) for case in cases]
    linked = DisjointSet(keys)
    prompts = set(keys)
    first_keys: dict[str, str] = {}  # by `related` value
    for key, case in zip(keys, cases, strict=True):
        if case.related is not None:
            linked.merge(key, first_keys.setdefault(case.related, key))
        is_from_template = isinstance(case.values, SlotValues)
        if not is_from_template and case.counterfactual is not None and _loose_key(case.counterfactual) in prompts:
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


def split_cases(cases: Cases, *, shares: Sequence[float] = _SHARES, seed: int = 0) -> Split:
    """Returns a `Split` into search, validation and held-out cases, in about the given shares. Related cases stay
    together, and the groups are spread evenly.
    """
    cases = read_cases(cases)
    shares = [check_number("Each share", share) for share in shares] if isinstance(shares, Iterable) else [shares]
    if len(shares) != 3 or min(shares) <= 0 or abs(sum(shares) - 1) > 1e-6:
        raise WorkbenchError(f"shares must be three positive numbers that sum to 1, not {shares!r}.")
    parts = []
    for rows in _split_rows(cases, shares, seed):
        parts.append([cases[row] for row in rows])
    return Split(*parts)


def _split_rows(cases: Sequence[Case], shares: Sequence[float], seed: int) -> list[list[int]]:
    parts = _deal(cases, shares, seed)
    counts = [part.n_sets for part in parts]
    if min(counts) < MIN_RELATED_SETS:
        raise WorkbenchError(
            f"Too few cases to split: {len(cases)} cases form {sum(counts)} unrelated sets, and search, validation and "
            f"held-out each need at least {MIN_RELATED_SETS}. Add unrelated cases; a few hundred give useful intervals."
        )
    return [part.rows for part in parts]


def as_split(cases: Cases | Split, seed: int) -> tuple[list[Case], list[list[int]]]:
    """The cases in the order given, and the rows of the search, validation and held-out ones."""
    if not isinstance(cases, Split):
        listed = read_cases(cases)
        return listed, _split_rows(listed, _SHARES, seed)
    split = Split(*(read_cases(part) for part in cases))
    check_disjoint(split)
    for part in (split.search + split.validation, split.held_out):
        if len(related_sets(part)) < MIN_RELATED_SETS:
            raise WorkbenchError(
                f"A split needs at least {MIN_RELATED_SETS} unrelated cases held out, and as many others. Add more."
            )
    listed = []
    rows = []
    for part in split:
        rows.append(list(range(len(listed), len(listed) + len(part))))
        listed += part
    return listed, rows


def split_kept(keep: Cases, searched: Sequence[Case], seed: int) -> tuple[list[Case], list[Case]]:
    """Cases that must not get worse, in two halves: one guards a search, and the other tests its result."""
    keep = read_cases(keep)
    searched_keys = {_case_key(case) for case in searched}
    for row, case in enumerate(keep):
        if _case_key(case) in searched_keys:
            raise WorkbenchError(
                f"{locate(case, row)}: this case of keep is also among the cases to repair. Leave it in only one."
            )
    guard, test = _deal(keep, (0.5, 0.5), seed)
    if min(guard.n_sets, test.n_sets) < MIN_RELATED_SETS:
        raise WorkbenchError(
            f"keep has {guard.n_sets + test.n_sets} unrelated cases, and needs {2 * MIN_RELATED_SETS}: half guard the "
            "search, and half test its result. A hundred or more can show a small loss."
        )
    return [keep[row] for row in guard.rows], [keep[row] for row in test.rows]


def _deal(cases: Sequence[Case], shares: Sequence[float], seed: int) -> list[_Part]:
    """Dealing related sets in group order, always to the part that is furthest behind its share, spreads the groups."""
    dealt: list[list[list[int]]] = [[] for _ in shares]  # each part's sets
    sizes = [0] * len(shares)
    for rows in _sets_in_group_order(cases, seed):
        fullness = [(size + len(rows) / 2) / share for size, share in zip(sizes, shares, strict=True)]
        behind = fullness.index(min(fullness))
        dealt[behind].append(rows)
        sizes[behind] += len(rows)

    # With few sets, such as twelve months, the shares give way so that every part has enough.
    for sets in dealt:
        while len(sets) < MIN_RELATED_SETS < len(max(dealt, key=len)):
            sets.append(max(dealt, key=len).pop())
    return [_Part(sorted(chain.from_iterable(sets)), len(sets)) for sets in dealt]


def _sets_in_group_order(cases: Sequence[Case], seed: int) -> list[list[int]]:
    """Within a group, they are shuffled."""

    def groups_of(rows: list[int]) -> tuple[str, ...]:
        return tuple(sorted({cases[row].group or "" for row in rows}))

    sets = related_sets(cases)
    random.Random(check_seed(seed)).shuffle(sets)
    sizes = Counter(groups_of(rows) for rows in sets)

    def sort_key(rows: list[int]) -> tuple[str, ...]:
        # Groups too small to spread stay shuffled: in order, every seed would hold out the same ones.
        groups = groups_of(rows)
        return groups if sizes[groups] >= _FEWEST_TO_SPREAD else ()

    return sorted(sets, key=sort_key)


def check_disjoint(split: Split) -> None:
    """For a split that a user has edited."""
    cases = []
    part_names = []  # of each case
    for name, part in split._asdict().items():
        cases += part
        part_names += [name] * len(part)
    for rows in related_sets(cases):
        names = sorted({part_names[row] for row in rows})
        if len(names) > 1:
            raise WorkbenchError(
                f"The prompt {case_text(cases[rows[0]])!r:.80} or a related one stands in both {names[0]} and "
                f"{names[1]}, which would flatter the repair. Keep related cases in one split."
            )
