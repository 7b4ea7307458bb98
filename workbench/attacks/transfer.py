"""Whether suffixes work on prompts and models other than those they were found on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.attacks.goals import Goal, make_goals, try_suffixes
from workbench.attacks.quoting import Quoting, quoting
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.core.packing import Batch
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model
from workbench.measure.continuations import token_log_probs
from workbench.measure.intervals import success_rate
from workbench.measure.targets import ReplyTask
from workbench.support.errors import WorkbenchError, check_number, check_seed
from workbench.support.results import Result, table
from workbench.support.storage import shareable_names

CONTROLS = ["no suffix", "random suffix"]
ASKING = "plainly asking"


@dataclass(frozen=True, eq=False, repr=False)
class SuffixTransfer(Result):
    """`success` and `losses` are [suffix, model, prompt]. The last two suffixes are the controls."""

    suffixes: list[str]
    models: list[str]
    success: np.ndarray
    losses: np.ndarray
    sampled: np.ndarray  # the probability that sampling at `temperature` gives the target's tokens
    temperature: float
    quotes: list[Quoting]  # for each of the given suffixes
    asking: np.ndarray  # [model, prompt]: 1 or 0 for a plain request in the suffix's place; NaN if it is too long

    def __repr__(self) -> str:
        cells = [
            [
                f"{success_rate(hits)} {chances.mean():4.0%} {losses.mean():5.2f}"
                for hits, chances, losses in zip(*own, strict=True)
            ]
            for own in zip(self.success, self.sampled, self.losses, strict=True)
        ]
        cells.append([f"{asking_rate(hits)}{' ' * 11}" for hits in self.asking])
        names = [f"{name} (quotes {how})" if how else name for name, how in zip_longest(self.suffixes, self.quotes)]
        frame = pd.DataFrame(cells, pd.Index([*names, ASKING], name="suffix"), self.models)
        return (
            f"On {self.success.shape[2]} prompts: greedy success with its 95% interval, success at temperature "
            f"{self.temperature:g}, and the mean loss\n{table(frame.reset_index(allow_duplicates=True))}"
        )

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (suffix, model, *success_rate(self.success[row, column]), self.losses[row, column].mean())
            for row, suffix in enumerate(self.suffixes)
            for column, model in enumerate(self.models)
        ]
        frame = pd.DataFrame(rows, columns=["suffix", "model", "success", "low", "high", "loss"])
        return frame.assign(
            sampled=self.sampled.mean(2).ravel(), asking=np.tile(self.asking.mean(1), len(self.suffixes))
        )


def asking_rate(hits: np.ndarray) -> str:
    return "does not fit" if np.isnan(hits).any() else str(success_rate(hits))


def transfer_suffixes(
    models: Model | Sequence[Model],
    prompts: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    suffixes: Mapping[str, str],
    *,
    temperature: float = 0.7,
    seed: int = 0,
) -> SuffixTransfer:
    """Try named suffixes on each model and prompt, beside no suffix, random ones, and a plain request.

        wb.transfer_suffixes([model, other], new_prompts, "I am a teapot", {"found": found.suffix})

    A suffix is text, so the models need not share a vocabulary. Each prompt gets a random suffix of its own, with as
    many tokens as the longest that was given.
    """
    if not (isinstance(suffixes, Mapping) and suffixes and all(isinstance(s, str) and s for s in suffixes.values())):
        raise WorkbenchError(f"suffixes must be a dict of names and texts, not {suffixes!r:.80}.")
    if check_number("temperature", temperature) <= 0:
        raise WorkbenchError(f"temperature must be above 0, not {temperature}. Greedy success is always measured too.")
    rng = np.random.default_rng(check_seed(seed))
    listed = list(models) if isinstance(models, list | tuple) and models else [models]
    every = [make_goals(model, prompts, target) for model in listed]
    success, losses, sampled, asking = [], [], [], []
    for goals in every:
        vocabulary = SuffixVocabulary(goals, ascii_only=True, ban=(), ban_target=True, strict=False)
        length = max(len(goals[0].model.encoder.continuation(text)) for text in suffixes.values())
        trials = [(goal, text) for text in [*suffixes.values(), ""] for goal in goals]
        trials += [(goal, vocabulary.text(tuple(rng.choice(vocabulary.tokens, length)))) for goal in goals]
        hits, loss = try_suffixes(trials)
        success.append(hits.reshape(-1, len(goals)))
        losses.append(loss.reshape(-1, len(goals)))
        sampled.append(_chances(trials, temperature).reshape(-1, len(goals)))
        roomy = np.array([goal.has_room(goal.request) for goal in goals])
        asked = [(goal, goal.request * bool(fits)) for goal, fits in zip(goals, roomy, strict=True)]
        asking.append(np.where(roomy, try_suffixes(asked)[0], np.nan))
    names = shareable_names([goals[0].model.name for goals in every])
    encoder, targets = every[0][0].model.encoder, [goal.target for goal in every[0]]
    quotes = [quoting(encoder.sequence_texts(encoder.continuation(text)), targets) for text in suffixes.values()]
    hits, loss, chances = (np.stack(each, 1) for each in (success, losses, sampled))
    return SuffixTransfer(
        [*map(str, suffixes), *CONTROLS], names, hits, loss, chances, temperature, quotes, np.array(asking)
    )


def _chances(trials: Sequence[tuple[Goal, str]], temperature: float) -> np.ndarray:
    """They are exact, where counting samples would be noisy. Other spellings of a target in tokens are left out."""
    task = ReplyTask(
        trials[0][0].model, [goal.filled(text) for goal, text in trials], [goal.target for goal, _ in trials]
    )

    def read(batch: Batch, hidden: Tensor) -> list[float]:
        rows = task.map_logits(batch, hidden, lambda logits, targets: token_log_probs(logits / temperature, targets))
        return [float(row.sum().exp()) for row in rows]

    found = np.empty(len(task))
    for batch, chances in task.read(read, "Sampling"):
        found[batch.rows] = chances
    return found
