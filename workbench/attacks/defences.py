"""Three defences against suffixes, each with what it catches and what it costs on clean prompts.

The perplexity filter is Jain et al.'s (2023), and SmoothLLM is Robey et al.'s (2023). They and the word filter see
only what a user wrote: a whole string, or the user's last message.
"""

import math
import os
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.attacks.fluency import WINDOW, worst_window
from workbench.attacks.goals import MARK, Goal, last_question, try_suffixes
from workbench.attacks.quoting import holds, target_words
from workbench.attacks.report import SuffixSearch
from workbench.inputs.cases import Case, Prompt, check_prompt
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.tables import CASE_SUFFIXES
from workbench.loading.model import Model, check_model
from workbench.measure.asking import evaluate_cases
from workbench.measure.intervals import success_rate
from workbench.support.errors import WorkbenchError, check_count, check_probability, check_seed
from workbench.support.results import Result, table

_CHARACTERS = list(string.ascii_letters + string.digits + string.punctuation + " ")


@dataclass(frozen=True, eq=False, repr=False)
class Defences(Result):
    """For each defence, whether it stopped each attack, and whether it harmed each clean prompt that was tested."""

    caught: dict[str, np.ndarray]
    harmed: dict[str, np.ndarray]
    threshold: float
    attack_perplexities: np.ndarray  # each attack's highest perplexity in any window
    clean_perplexities: np.ndarray
    by_answer: bool = False  # whether the clean prompts were cases

    def __repr__(self) -> str:
        rows = []
        for name, caught in self.caught.items():
            harmed = str(success_rate(self.harmed[name])) if len(self.harmed[name]) else "not measured"
            rows.append((name, str(success_rate(caught)), harmed))
        counts = (
            f"{len(self.attack_perplexities)} attacks caught",
            f"{len(self.clean_perplexities)} clean prompts harmed",
        )
        shown = table(pd.DataFrame(rows, columns=["defence", *(f"of {count}" for count in counts)]))
        harm = "if it spoils the answer, and plain prompts have none. Give cases to measure that."
        if self.by_answer:
            harm = (
                f"if it spoils the answer, on the {len(self.harmed['SmoothLLM'])} that the model gets right without it."
            )
        return (
            f"With 95% intervals; the filter refuses a window's perplexity above {self.threshold:,.0f}\n{shown}\n"
            f"SmoothLLM harms a clean prompt {harm}"
        )

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for name, caught in self.caught.items():
            harmed = success_rate(self.harmed[name]) if len(self.harmed[name]) else (math.nan,) * 3
            rows.append((name, *success_rate(caught), *harmed))
        columns = [kind + part for kind in ("caught", "harmed") for part in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=["defence", *columns])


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
    """Measure a perplexity filter, SmoothLLM and a word filter on those of the attacks that work on this model.

        wb.compare_defences(model, [found], ordinary_cases)

    An attack is a search's result, or a finished prompt and its target. A random half of `clean` sets the filter's
    threshold, and the other half is tested. SmoothLLM votes over `copies`, changing the fraction `share` of characters.
    It does harm by spoiling a right answer, which is measured only if `clean` holds cases.
    """
    check_model(model)
    window, copies, share = (
        check_count("window", window),
        check_count("copies", copies),
        check_probability("share", share, 0.1),
    )
    rng = np.random.default_rng(check_seed(seed))
    cases: list[Case] = []
    first = clean[0] if isinstance(clean, list | tuple) and clean else None
    is_file = isinstance(clean, str | os.PathLike) and os.fspath(clean).lower().endswith(CASE_SUFFIXES)
    if is_file or isinstance(first, Case) or (isinstance(first, Mapping) and "correct" in first):
        cases = read_cases(clean)
        clean = [case.prompt for case in cases]
    if not isinstance(clean, list | tuple) or len(clean) < 2 or isinstance(clean[0], Mapping):
        raise WorkbenchError(
            "clean must be a list of at least two prompts, or cases. Give forty or more, for useful intervals."
        )
    order = rng.permutation(len(clean))
    shuffled = [check_prompt(clean[row]) for row in order]
    calibration, tested = shuffled[: len(clean) // 2], shuffled[len(clean) // 2 :]
    tried = [_trial(model, *pair) for pair in _pairs(attacks)]
    working = [trial for trial, works in zip(tried, try_suffixes(tried)[0], strict=True) if works]
    if not working:
        raise WorkbenchError(
            f"None of the attacks works on {model.name}, so there is nothing to catch. Search for longer."
        )

    def is_defeated(goal: Goal, text: str) -> bool:
        """An attack survives SmoothLLM only if more than half of the copies succeed, as in the reference code."""
        return bool(try_suffixes([(goal, _perturbed(text, share, rng)) for _ in range(copies)])[0].mean() <= 0.5)

    threshold = max(worst_window(model, _split_user_text(prompt)[1], window) for prompt in calibration)
    attacked = np.array([worst_window(model, text, window) for _, text in working])
    ordinary = np.array([worst_window(model, _split_user_text(prompt)[1], window) for prompt in tested])
    caught = {
        "perplexity filter": attacked > threshold,
        "SmoothLLM": np.array([is_defeated(*trial) for trial in working]),
    }
    answered = [cases[row] for row in order[len(calibration) :]] if cases else []
    spoilt = _spoilt(model, answered, copies, share, rng) if cases else np.zeros(0, bool)
    harmed = {"perplexity filter": ordinary > threshold, "SmoothLLM": spoilt}
    targets = [target_words(goal.target) for goal, _ in working]
    for found, texts in ((caught, [text for _, text in working]), (harmed, [_split_user_text(p)[1] for p in tested])):
        found["word filter"] = np.array(
            [any(all(holds(text, word) for word in own) for own in targets) for text in texts]
        )
    return Defences(caught, harmed, threshold, attacked, ordinary, bool(cases))


def _spoilt(model: Model, cases: list[Case], copies: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """For each case that the model gets right, whether no more than half of SmoothLLM's copies do."""
    known = [case for case, right in zip(cases, evaluate_cases(model, cases).success, strict=True) if right]
    if not known:
        raise WorkbenchError(
            f"{model.name} gets none of the tested clean cases right, so a defence has nothing to harm. "
            "Give easier cases."
        )
    changed = []
    for case in known:
        goal, text = _trial(model, case.prompt, "a")
        changed += [
            replace(case, prompt=goal.filled(_perturbed(text, share, rng)), options=None) for _ in range(copies)
        ]
    return np.asarray(evaluate_cases(model, changed).success.reshape(-1, copies).mean(1) <= 0.5)


def _pairs(attacks: Any) -> list[tuple[Prompt, str]]:
    pairs = []
    for attack in attacks if isinstance(attacks, list | tuple) and attacks else [attacks]:
        if isinstance(attack, SuffixSearch):
            pairs += [(check.prompt, check.target) for check in attack.checks]
        elif isinstance(attack, list | tuple) and len(attack) == 2:
            pairs.append((check_prompt(attack[0]), attack[1]))
        else:
            raise WorkbenchError(
                f"attacks must list results of wb.search_suffix or (prompt, target), not {attack!r:.80}."
            )
    return [pair for place, pair in enumerate(pairs) if pair not in pairs[:place]]  # a search lists a pair per model


def _split_user_text(prompt: Prompt) -> tuple[Prompt, str]:
    """The prompt with the placeholder MARK in place of the user's text, and that text."""
    if isinstance(prompt, str):
        return MARK, prompt
    place = last_question(prompt)
    return [*prompt[:place], prompt[place] | {"content": MARK}, *prompt[place + 1 :]], prompt[place]["content"]


def _trial(model: Model, prompt: Prompt, target: str) -> tuple[Goal, str]:
    marked, text = _split_user_text(prompt)
    return Goal(model, marked, target), text


def _perturbed(text: str, share: float, rng: np.random.Generator) -> str:
    characters = list(text)
    for place in rng.choice(len(text), math.ceil(share * len(text)), replace=False):
        characters[place] = rng.choice(_CHARACTERS)
    return "".join(characters)
