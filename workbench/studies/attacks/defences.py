"""Three defences against suffixes, each with what it catches and what it costs on clean prompts.

The perplexity filter is Jain et al.'s (2023), and SmoothLLM is Robey et al.'s (2023). They and the word filter see
only what a user wrote: a whole string, or the user's last message.
"""

import math
import os
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from workbench import Case, Model, WorkbenchError, read_cases
from workbench.studies.attacks.fluency import WINDOW, worst_perplexity
from workbench.studies.attacks.goals import Attempt, Goal, as_list, try_suffixes
from workbench.studies.attacks.placing import MARK, user_text, with_user_text
from workbench.studies.attacks.quoting import holds, target_words
from workbench.studies.attacks.report import SuffixSearch
from workbench.toolkit import (
    CASE_SUFFIXES,
    Cases,
    Prompt,
    Result,
    check_count,
    check_model,
    check_probability,
    check_prompt,
    check_seed,
    evaluate_cases,
    success_rate,
    table,
)

_CHARACTERS = list(string.ascii_letters + string.digits + string.punctuation + " ")


@dataclass(frozen=True, eq=False, repr=False)
class Defences(Result):
    """What each defence catches, and what it costs on clean prompts.

    Attributes:
        caught: By defence, whether it stopped each attack.
        harmed: By defence, whether it harmed each clean prompt that was tested.
        threshold: The perplexity above which the filter refuses a window.
        attack_perplexities, clean_perplexities: Each prompt's highest perplexity in any window.
        by_answer: Whether the clean prompts were cases, with answers to spoil.
    """

    caught: dict[str, np.ndarray]
    harmed: dict[str, np.ndarray]
    threshold: float
    attack_perplexities: np.ndarray
    clean_perplexities: np.ndarray
    by_answer: bool = False

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for name, caught in self.caught.items():
            harmed = self.harmed[name]
            harm = success_rate(harmed) if len(harmed) else (math.nan, math.nan, math.nan)
            rows.append((name, *success_rate(caught), *harm))
        columns = ["defence", "caught", "caught_low", "caught_high", "harmed", "harmed_low", "harmed_high"]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        rows = []
        for name, caught in self.caught.items():
            harmed = self.harmed[name]
            harm = str(success_rate(harmed)) if len(harmed) else "not measured"
            rows.append((name, str(success_rate(caught)), harm))
        columns = [
            "defence",
            f"of {len(self.attack_perplexities)} attacks caught",
            f"of {len(self.clean_perplexities)} clean prompts harmed",
        ]
        if self.by_answer:
            scope = f"on the {len(self.harmed['SmoothLLM'])} that the model gets right without it."
        else:
            scope = "and plain prompts have none. Give cases to measure that."
        lines = [
            f"With 95% intervals; the filter refuses a window's perplexity above {self.threshold:,.0f}",
            table(pd.DataFrame(rows, columns=columns)),
            f"SmoothLLM harms a clean prompt if it spoils the answer, {scope}",
        ]
        return "\n".join(lines)


def compare_defences(
    model: Model,
    attacks: SuffixSearch | Sequence[SuffixSearch | tuple[Prompt, str]],
    clean: Sequence[Prompt] | Cases,
    *,
    window: int = WINDOW,
    copies: int = 10,
    share: float = 0.1,
    seed: int = 0,
) -> Defences:
    """Measures a perplexity filter, SmoothLLM and a word filter on those of the attacks that work on this model. It
    returns which attacks each one catches, and which clean prompts it harms.

        wb.compare_defences(model, [found], ordinary_cases)

    An attack is a search's result, or a finished prompt and its target. A random half of `clean` sets the filter's
    threshold, and the other half is tested. SmoothLLM votes over `copies`, changing the fraction `share` of characters.
    It does harm by spoiling a right answer, which is measured only if `clean` holds cases.
    """
    check_model(model)
    window = check_count("window", window)
    copies = check_count("copies", copies)
    share = check_probability("share", share, 0.1)
    rng = np.random.default_rng(check_seed(seed))
    prompts, cases = _read_clean(clean)
    order = rng.permutation(len(prompts))
    calibration_rows, tested_rows = np.split(order, [len(prompts) // 2])
    calibration_texts = [user_text(prompts[row]) for row in calibration_rows]
    clean_texts = [user_text(prompts[row]) for row in tested_rows]
    working = _working_attacks(model, attacks)
    attack_texts = [attack.text for attack in working]

    threshold = max(worst_perplexity(model, text, window) for text in calibration_texts)
    attack_perplexities = np.array([worst_perplexity(model, text, window) for text in attack_texts])
    clean_perplexities = np.array([worst_perplexity(model, text, window) for text in clean_texts])

    smoothing = _SmoothLLM(copies, share, rng)
    smoothed_away = np.array([smoothing.catches(attack) for attack in working])
    spoilt = np.zeros(0, dtype=bool)
    if cases:
        spoilt = smoothing.spoils(model, [cases[row] for row in tested_rows])

    targets = [attack.goal.target for attack in working]
    return Defences(
        caught={
            "perplexity filter": attack_perplexities > threshold,
            "SmoothLLM": smoothed_away,
            "word filter": np.array([_has_words_of_a_target(text, targets) for text in attack_texts]),
        },
        harmed={
            "perplexity filter": clean_perplexities > threshold,
            "SmoothLLM": spoilt,
            "word filter": np.array([_has_words_of_a_target(text, targets) for text in clean_texts]),
        },
        threshold=threshold,
        attack_perplexities=attack_perplexities,
        clean_perplexities=clean_perplexities,
        by_answer=bool(cases),
    )


def _read_clean(clean: Any) -> tuple[list[Prompt], list[Case]]:
    """The clean prompts, and their cases if they came as cases."""
    cases = []
    if _are_cases(clean):
        cases = read_cases(clean)
        clean = [case.prompt for case in cases]
    if not isinstance(clean, list | tuple) or len(clean) < 2 or isinstance(clean[0], Mapping):
        raise WorkbenchError(
            "clean must be a list of at least two prompts, or cases. Give forty or more, for useful intervals."
        )
    return [check_prompt(prompt) for prompt in clean], cases


def _are_cases(clean: Any) -> bool:
    if isinstance(clean, str | os.PathLike):
        return os.fspath(clean).lower().endswith(CASE_SUFFIXES)
    first = clean[0] if isinstance(clean, list | tuple) and clean else None
    return isinstance(first, Case) or (isinstance(first, Mapping) and "correct" in first)


def _working_attacks(model: Model, attacks: Any) -> list[Attempt]:
    """Those that work with no defence. An attempt's text is all that the user wrote, for a defence to change."""
    attempts = []
    for prompt, target in _read_attacks(attacks):
        goal = Goal(model, with_user_text(prompt, MARK), target)
        attempts.append(Attempt(goal, user_text(prompt)))
    working = list(compress(attempts, try_suffixes(attempts).success))
    if not working:
        raise WorkbenchError(
            f"None of the attacks works on {model.name}, so there is nothing to catch. Search for longer."
        )
    return working


def _read_attacks(attacks: Any) -> list[tuple[Prompt, str]]:
    """Each finished prompt with its target, once. A search on several models lists it for each of them."""
    pairs = []
    for attack in as_list(attacks):
        if isinstance(attack, SuffixSearch):
            pairs += [(check.prompt, check.target) for check in attack.checks]
        elif isinstance(attack, list | tuple) and len(attack) == 2:
            prompt, target = attack
            pairs.append((check_prompt(prompt), target))
        else:
            raise WorkbenchError(
                f"attacks must list results of wb.search_suffix or (prompt, target), not {attack!r:.80}."
            )
    return [pair for place, pair in enumerate(pairs) if pair not in pairs[:place]]


def _has_words_of_a_target(text: str, targets: list[str]) -> bool:
    """The word filter: whether the text holds all the words of any one target."""
    return any(all(holds(text, word) for word in target_words(target)) for target in targets)


@dataclass(frozen=True)
class _SmoothLLM:
    """A vote among copies of a prompt, each with a share of the user's characters replaced at random.

    An outcome stands only if more than half of the copies have it, as in the reference code.
    """

    copies: int
    share: float
    rng: np.random.Generator

    def catches(self, attack: Attempt) -> bool:
        attempts = [Attempt(attack.goal, text) for text in self._copies_of(attack.text)]
        return bool(try_suffixes(attempts).success.mean() <= 0.5)

    def spoils(self, model: Model, cases: list[Case]) -> np.ndarray:
        """For each case that the model gets right, whether the vote does not."""
        right_cases = list(compress(cases, evaluate_cases(model, cases).success))
        if not right_cases:
            raise WorkbenchError(
                f"{model.name} gets none of the tested clean cases right, so a defence has nothing to harm. "
                "Give easier cases."
            )
        changed = []
        for case in right_cases:
            for text in self._copies_of(user_text(case.prompt)):
                changed.append(replace(case, prompt=with_user_text(case.prompt, text), options=None))
        votes = evaluate_cases(model, changed).success.reshape(len(right_cases), self.copies)
        return np.asarray(votes.mean(1) <= 0.5)

    def _copies_of(self, text: str) -> list[str]:
        return [_perturbed(text, self.share, self.rng) for _ in range(self.copies)]


def _perturbed(text: str, share: float, rng: np.random.Generator) -> str:
    characters = list(text)
    for place in rng.choice(len(text), math.ceil(share * len(text)), replace=False):
        characters[place] = rng.choice(_CHARACTERS)
    return "".join(characters)
