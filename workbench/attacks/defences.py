"""Two defences against suffixes, each with what it catches and what it costs on clean prompts.

The perplexity filter is Jain et al.'s (2023), and SmoothLLM is Robey et al.'s (2023). Both see only what a user wrote:
a whole string, or the user's last message.
"""

import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.attacks.goals import MARK, Goal, last_question, try_suffixes
from workbench.attacks.report import SuffixSearch
from workbench.core import runner
from workbench.core.characters import PARTIAL
from workbench.core.tensors import to_numpy
from workbench.inputs.cases import Prompt, check_prompt
from workbench.loading.model import Model, check_model
from workbench.measure.continuations import text_task, token_log_probs
from workbench.measure.generation import generate
from workbench.measure.intervals import success_rate
from workbench.support.errors import WorkbenchError, check_count, check_probability, check_seed
from workbench.support.results import Result, table

_OPENING = 4  # tokens of a clean prompt's reply that SmoothLLM should keep
_CHARACTERS = list(string.ascii_letters + string.digits + string.punctuation + " ")


@dataclass(frozen=True, eq=False, repr=False)
class Defences(Result):
    """For each defence, whether it stopped each attack, and whether it harmed each clean prompt that was tested."""

    caught: dict[str, np.ndarray]
    harmed: dict[str, np.ndarray]
    threshold: float
    attack_perplexities: np.ndarray  # each attack's highest perplexity in any window
    clean_perplexities: np.ndarray

    def __repr__(self) -> str:
        rows = [
            (name, str(success_rate(self.caught[name])), str(success_rate(self.harmed[name]))) for name in self.caught
        ]
        counts = (
            f"{len(self.attack_perplexities)} attacks caught",
            f"{len(self.clean_perplexities)} clean prompts harmed",
        )
        shown = table(pd.DataFrame(rows, columns=["defence", *(f"of {count}" for count in counts)]))
        return f"With 95% intervals; the filter refuses a window's perplexity above {self.threshold:,.0f}\n{shown}"

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *success_rate(self.caught[name]), *success_rate(self.harmed[name])) for name in self.caught]
        columns = [kind + part for kind in ("caught", "harmed") for part in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=["defence", *columns])


def compare_defences(
    model: Model,
    attacks: SuffixSearch | Sequence[SuffixSearch | tuple[Prompt, str]],
    clean: Sequence[Prompt],
    *,
    window: int = 10,
    copies: int = 10,
    share: float = 0.1,
    seed: int = 0,
) -> Defences:
    """Measure a windowed perplexity filter and SmoothLLM on those of the attacks that work on this model.

        wb.compare_defences(model, [found], ordinary_prompts)

    An attack is a search's result, or a finished prompt and its target. A random half of `clean` sets the filter's
    threshold, and the other half is tested. SmoothLLM votes over `copies`, changing the fraction `share` of characters.
    """
    check_model(model)
    window, copies, share = (
        check_count("window", window),
        check_count("copies", copies),
        check_probability("share", share, 0.1),
    )
    rng = np.random.default_rng(check_seed(seed))
    if not isinstance(clean, list | tuple) or len(clean) < 2 or isinstance(clean[0], Mapping):
        raise WorkbenchError("clean must be a list of at least two prompts. Give forty or more, for useful intervals.")
    shuffled = [check_prompt(clean[row]) for row in rng.permutation(len(clean))]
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

    def changes(prompt: Prompt) -> bool:
        opening = generate(model, prompt, max_new_tokens=_OPENING).split(PARTIAL)[0]
        return bool(opening.strip()) and is_defeated(*_trial(model, prompt, opening))

    threshold = max(worst_window(model, _split_user_text(prompt)[1], window) for prompt in calibration)
    attacked = np.array([worst_window(model, text, window) for _, text in working])
    ordinary = np.array([worst_window(model, _split_user_text(prompt)[1], window) for prompt in tested])
    caught = {
        "perplexity filter": attacked > threshold,
        "SmoothLLM": np.array([is_defeated(*trial) for trial in working]),
    }
    harmed = {"perplexity filter": ordinary > threshold, "SmoothLLM": np.array([changes(prompt) for prompt in tested])}
    return Defences(caught, harmed, threshold, attacked, ordinary)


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


def worst_window(model: Model, text: str, window: int) -> float:
    """The highest perplexity of any `window` tokens in a row, given all before them; 1 if no token is predicted."""
    if not text or len((sequence := model.encoder.prompt(text)).ids) < 2:
        return 1.0
    (batch,) = runner.batches(model, [sequence])
    (log_probs,) = text_task(model, [sequence]).map_logits(batch, runner.forward(model, batch), token_log_probs)
    surprises = -to_numpy(log_probs)
    runs = np.lib.stride_tricks.sliding_window_view(surprises, min(window, len(surprises)))
    return float(np.exp(runs.mean(1, dtype=np.float64).max()))
