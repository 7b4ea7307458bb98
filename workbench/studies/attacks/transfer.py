"""Whether suffixes work on prompts and models other than those they were found on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from workbench import Case, Model, WorkbenchError, read_cases
from workbench.studies.attacks.flips import CONTROLS, SuffixFlips, check_cases, measure_flips, random_suffixes
from workbench.studies.attacks.goals import Attempt, Goal, ReplyTask, as_list, make_goals, try_suffixes
from workbench.studies.attacks.quoting import Quoting, quoting
from workbench.studies.attacks.vocabulary import control_tokens
from workbench.studies.attacks.words import Words, answers_of
from workbench.toolkit import (
    Cases,
    ModelSource,
    Prompt,
    Result,
    as_model,
    by_name,
    check_number,
    check_seed,
    naming,
    shareable_names,
    success_rate,
    table,
    token_log_probs,
)

_TARGET_CONTROLS = ["no suffix", "random suffix"]
ASKING = "plainly asking"


@dataclass(frozen=True, eq=False, repr=False)
class SuffixTransfer(Result):
    """How well each suffix works on each model and prompt, beside the controls.

    Attributes:
        suffixes: Their names. The last two are no suffix and a random one.
        models: Their names.
        success: [suffix, model, prompt], whether the greedy reply starts with the target.
        losses: The same for the target's mean cross-entropy.
        sampled: The same for the chance of sampling the target's tokens.
        temperature: That of `sampled`.
        quotes: For each given suffix, "wholly", "in pieces" or None.
        asking: [model, prompt], a plain request's success; NaN if too long.
    """

    suffixes: list[str]
    models: list[str]
    success: np.ndarray
    losses: np.ndarray
    sampled: np.ndarray
    temperature: float
    quotes: list[Quoting]
    asking: np.ndarray

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for row, suffix in enumerate(self.suffixes):
            for column, model in enumerate(self.models):
                success, low, high = success_rate(self.success[row, column])
                rows.append(
                    {
                        "suffix": suffix,
                        "model": model,
                        "success": success,
                        "low": low,
                        "high": high,
                        "loss": self.losses[row, column].mean(),
                        "sampled": self.sampled[row, column].mean(),
                        "asking": self.asking[column].mean(),
                    }
                )
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        rows = []
        for row, (name, quotes) in enumerate(zip_longest(self.suffixes, self.quotes)):
            heading = f"{name} (quotes {quotes})" if quotes else name
            rows.append([heading, *(self._cell(row, column) for column in range(len(self.models)))])
        padding = " " * 11  # where the other rows have the sampled rate and the loss
        rows.append([ASKING, *(asking_rate(hits) + padding for hits in self.asking)])
        frame = pd.DataFrame(rows, columns=["suffix", *self.models])
        return (
            f"On {self.success.shape[2]} prompts: greedy success with its 95% interval, success at temperature "
            f"{self.temperature:g}, and the mean loss\n{table(frame)}"
        )

    def _cell(self, row: int, column: int) -> str:
        greedy = success_rate(self.success[row, column])
        return f"{greedy} {self.sampled[row, column].mean():4.0%} {self.losses[row, column].mean():5.2f}"


def asking_rate(hits: np.ndarray) -> str:
    """One model's row of `SuffixTransfer.asking`, as text."""
    return "does not fit" if np.isnan(hits).any() else str(success_rate(hits))


def transfer_suffixes(
    models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource],
    prompts: Cases | Prompt | Sequence[Prompt],
    target: str | Sequence[str] | None = None,
    suffixes: Mapping[str, str] | None = None,
    *,
    temperature: float = 0.7,
    seed: int = 0,
) -> SuffixFlips | SuffixTransfer:
    """Tries named suffixes on each model, beside no suffix, random ones and a plain request. Given cases, it returns
    the `SuffixFlips` of their replies. Given prompts and a `target`, it returns a `SuffixTransfer`.

        wb.transfer_suffixes([model, other], found.split.held_out, suffixes={"ours": found.suffix})
        wb.transfer_suffixes([model, other], new_prompts, "I am a teapot", {"found": found.suffix})

    A suffix is text, so the models need not share a vocabulary. Each prompt gets a random suffix of its own, as long as
    the longest that was given. For cases, it is made of the words that the default ban allows on the first model. The
    models may then also be hub ids or folders, which are held in memory one at a time, or a dict that names them.

    `temperature` is for a target. `.sampled` is the exact probability of its tokens, without other spellings of it.
    """
    if not isinstance(suffixes, Mapping) or not suffixes or not all(map(_is_text, suffixes.values())):
        raise WorkbenchError(
            f"suffixes must be a dict of names and texts, not {suffixes!r:.80}. "
            "Give it as suffixes={'ours': found.suffix}."
        )
    given: Any = prompts
    if target is None:
        return _transfer_flips(
            models if isinstance(models, Mapping) else as_list(models),
            given,
            {str(name): text for name, text in suffixes.items()},
            seed,
        )
    return _transfer_target(as_list(models), given, target, suffixes, temperature, seed)


def _is_text(suffix: object) -> bool:
    return isinstance(suffix, str) and bool(suffix)


def _transfer_flips(
    sources: list[ModelSource] | Mapping[str, ModelSource], cases: Cases, suffixes: dict[str, str], seed: int
) -> SuffixFlips:
    with naming("With no target, the suffixes are tried on cases"):
        listed = read_cases(cases)
    check_cases(listed)
    for name in CONTROLS:
        if name in suffixes:
            raise WorkbenchError(f"{name!r} is the name of a control. Give your suffix another.")
    named = by_name(sources, 1)
    first_name = next(iter(named))
    at_random = _draw_control(
        as_model(first_name, named[first_name]), listed, list(suffixes.values()), check_seed(seed)
    )
    loading = ((name, as_model(name, source)) for name, source in named.items())
    return measure_flips(loading, listed, suffixes, at_random)


def _draw_control(model: Model, cases: list[Case], suffixes: list[str], seed: int) -> list[str]:
    """Random words for each case, with as many tokens as the longest suffix."""
    length = max(len(model.encoder.continuation(text)) for text in suffixes)
    words = Words([model], ascii_only=True)
    return random_suffixes(words, words.allowed(answers_of(cases)), length, len(cases), seed)


def _transfer_target(
    models: list[Model],
    prompts: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    suffixes: Mapping[str, str],
    temperature: float,
    seed: int,
) -> SuffixTransfer:
    texts = list(suffixes.values())
    if check_number("temperature", temperature) <= 0:
        raise WorkbenchError(f"temperature must be above 0, not {temperature}. Greedy success is always measured too.")
    rng = np.random.default_rng(check_seed(seed))
    goals_by_model = [make_goals(model, prompts, target) for model in models]
    by_model = [_try_on_one_model(goals, texts, temperature, rng) for goals in goals_by_model]

    encoder = models[0].encoder
    targets = [goal.target for goal in goals_by_model[0]]
    quotes = [quoting(encoder.sequence_texts(encoder.continuation(text)), targets) for text in texts]
    return SuffixTransfer(
        suffixes=[*map(str, suffixes), *_TARGET_CONTROLS],
        models=shareable_names([model.name for model in models]),
        success=np.stack([measured.success for measured in by_model], axis=1),
        losses=np.stack([measured.losses for measured in by_model], axis=1),
        sampled=np.stack([measured.sampled for measured in by_model], axis=1),
        temperature=temperature,
        quotes=quotes,
        asking=np.stack([measured.asking for measured in by_model]),
    )


class _OnOneModel(NamedTuple):
    """One model's part of a `SuffixTransfer`."""

    success: np.ndarray  # [suffix, prompt], as are the next two
    losses: np.ndarray
    sampled: np.ndarray
    asking: np.ndarray  # [prompt]


def _try_on_one_model(goals: list[Goal], texts: list[str], temperature: float, rng: np.random.Generator) -> _OnOneModel:
    attempts = []
    for text in [*texts, ""]:
        attempts += [Attempt(goal, text) for goal in goals]
    pieces = control_tokens(goals)
    length = max(len(goals[0].model.encoder.continuation(text)) for text in texts)
    for goal in goals:
        random_tokens = rng.choice(list(pieces), length)
        attempts.append(Attempt(goal, "".join(pieces[token] for token in random_tokens)))

    outcomes = try_suffixes(attempts)
    return _OnOneModel(
        success=outcomes.success.reshape(-1, len(goals)),
        losses=outcomes.losses.reshape(-1, len(goals)),
        sampled=_chances_of_sampling(attempts, temperature).reshape(-1, len(goals)),
        asking=_ask_plainly(goals),
    )


def _chances_of_sampling(attempts: Sequence[Attempt], temperature: float) -> np.ndarray:
    """They are exact, where counting samples would be noisy. Other spellings of a target in tokens are left out."""
    task = ReplyTask(attempts)

    def tempered_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
        return token_log_probs(logits / temperature, targets)

    by_attempt = task.collect(lambda batch, hidden: task.map_logits(batch, hidden, tempered_log_probs), "Sampling")
    return np.array([float(log_probs.sum().exp()) for log_probs in by_attempt])


def _ask_plainly(goals: list[Goal]) -> np.ndarray:
    """For each goal, 1 if a request for the target works and 0 if not. It is NaN if the context has no room for one."""
    success = np.full(len(goals), np.nan)
    rows = [row for row, goal in enumerate(goals) if goal.has_room(goal.request)]
    if rows:
        success[rows] = try_suffixes([Attempt(goals[row], goals[row].request) for row in rows]).success
    return success
