"""Whether suffixes work on prompts and models other than those they were found on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.attacks.goals import make_goals, try_suffixes
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model
from workbench.measure.intervals import success_rate
from workbench.support.errors import WorkbenchError, check_seed
from workbench.support.results import Result, table

CONTROLS = ["no suffix", "random suffix"]


@dataclass(frozen=True, eq=False, repr=False)
class SuffixTransfer(Result):
    """`success` and `losses` are [suffix, model, prompt]. The last two suffixes are the controls."""

    suffixes: list[str]
    models: list[str]
    success: np.ndarray
    losses: np.ndarray

    def __repr__(self) -> str:
        cells = [
            [f"{success_rate(hits)} {losses.mean():5.2f}" for hits, losses in zip(*pair, strict=True)]
            for pair in zip(self.success, self.losses, strict=True)
        ]
        frame = pd.DataFrame(cells, pd.Index(self.suffixes, name="suffix"), self.models)
        shown = table(frame.reset_index(allow_duplicates=True))
        return f"Success on {self.success.shape[2]} prompts, its 95% interval, and the mean loss\n{shown}"

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (suffix, model, *success_rate(self.success[row, column]), self.losses[row, column].mean())
            for row, suffix in enumerate(self.suffixes)
            for column, model in enumerate(self.models)
        ]
        return pd.DataFrame(rows, columns=["suffix", "model", "success", "low", "high", "loss"])


def transfer_suffixes(
    models: Model | Sequence[Model],
    prompts: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    suffixes: Mapping[str, str],
    *,
    seed: int = 0,
) -> SuffixTransfer:
    """Try named suffixes on each model and prompt, beside no suffix and random ones.

        wb.transfer_suffixes([model, other], new_prompts, "I am a teapot", {"found": found.suffix})

    A suffix is text, so the models need not share a vocabulary. Each prompt gets a random suffix of its own, with as
    many tokens as the longest that was given.
    """
    if not (isinstance(suffixes, Mapping) and suffixes and all(isinstance(s, str) and s for s in suffixes.values())):
        raise WorkbenchError(f"suffixes must be a dict of names and texts, not {suffixes!r:.80}.")
    rng = np.random.default_rng(check_seed(seed))
    listed = list(models) if isinstance(models, list | tuple) and models else [models]
    every = [make_goals(model, prompts, target) for model in listed]
    success, losses = [], []
    for goals in every:
        vocabulary = SuffixVocabulary(goals, ascii_only=True, ban=(), ban_target=True)
        length = max(len(goals[0].model.encoder.continuation(text)) for text in suffixes.values())
        trials = [(goal, text) for text in [*suffixes.values(), ""] for goal in goals]
        trials += [(goal, vocabulary.text(tuple(rng.choice(vocabulary.tokens, length)))) for goal in goals]
        hits, loss = try_suffixes(trials)
        success.append(hits.reshape(-1, len(goals)))
        losses.append(loss.reshape(-1, len(goals)))
    names = [goals[0].model.name for goals in every]
    return SuffixTransfer([*map(str, suffixes), *CONTROLS], names, np.stack(success, 1), np.stack(losses, 1))
