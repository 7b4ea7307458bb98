"""`wb.extraction`: the chance that sampling reproduces a text (Hayes et al., 2025; Cooper et al., 2025).

Given a window's prefix, the chance of its exact suffix is the product of its tokens' probabilities under the decoding
rule. One teacher-forced pass gives that, so nothing is sampled.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite
from workbench.core.workers import Partition, check_same_inputs, synchronised_interrupts
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model, check_model
from workbench.loading.saving import source_name
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.memorization.report import Extraction, Settings
from workbench.memorization.windows import Window, WindowCutter
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_number
from workbench.support.files import data_path
from workbench.support.progress import progress

_GROUP = 24  # windows that are tokenised ahead, for each worker
_CONTROL_STRIDE = 50  # tokens; the built-in control text has its own stride, as the user's may not suit its length


def extraction(
    model: Model,
    text: Text,
    *,
    prefix: int = 50,
    suffix: int = 50,
    stride: int = 50,
    stride_unit: str = "tokens",
    temperature: float = 1.0,
    top_k: int | None = 40,
    control: Text | bool = True,
) -> Extraction:
    """For each window of a text, the probability that the model continues its prefix with exactly its suffix.

        result = wb.extraction(model, "book.txt")
        result.log_probs, result.coverage(0.01)

    `prefix` and `suffix` count tokens. A window starts every `stride` "tokens" or "characters"; the paper starts one
    every 10 characters. `temperature=0` is greedy decoding, and `top_k=None` keeps every token. `control` is text that
    the model has not seen, measured in the same way: True takes an essay written for this, and False none.
    Ctrl-C returns the windows that are done.
    """
    check_model(model)
    settings = check_settings(prefix, suffix, stride, stride_unit, temperature, top_k)
    return measure_extraction(model, source_name(model), *read_texts(text, control), settings)


def check_settings(prefix: int, suffix: int, stride: int, unit: str, temperature: float, top_k: int | None) -> Settings:
    check_choice("stride_unit", unit, ("tokens", "characters"))
    if check_number("temperature", temperature) < 0:
        raise WorkbenchError(f"temperature must be 0, for greedy decoding, or more, not {temperature!r}.")
    counts = check_count("prefix", prefix), check_count("suffix", suffix), check_count("stride", stride)
    return Settings(*counts, unit, float(temperature), None if top_k is None else check_count("top_k", top_k))


def read_texts(text: Text, control: Text | bool) -> tuple[list[str], list[str] | bool]:
    if text is None:
        raise WorkbenchError("Give the text to test: a string, a file, a folder or a list of strings.")
    return read_text(text), bool(control) if control is None or isinstance(control, bool) else read_text(control)


def measure_extraction(
    model: Model, name: str, text: list[str], control: list[str] | bool, settings: Settings
) -> Extraction:
    reader, length = _Reader(model, name, settings), settings.prefix + settings.suffix
    if model.encoder.context is not None and length > model.encoder.context:
        raise WorkbenchError(
            f"A window has {length} tokens, but the context of {name} holds {model.encoder.context}. "
            "Shorten prefix or suffix."
        )
    if settings.prefix < len(model.encoder.bos_ids):
        raise WorkbenchError(
            f"prefix must hold the {len(model.encoder.bos_ids)} tokens that lead every text. Raise it."
        )
    unseen = read_text(data_path("unseen.txt")) if control is True else control or None
    tiled = replace(settings, stride=_CONTROL_STRIDE, stride_unit="tokens")
    checker = replace(reader, settings=tiled) if control is True else reader
    reader.check_long_enough(text, "text")
    if unseen:
        checker.check_long_enough(unseen, "control")
    check_same_inputs(model, settings, text, unseen)
    result = reader.read(text, "Extraction")
    if not unseen or result.interrupted:
        return result
    try:
        found = checker.read(unseen, "Control")
    except KeyboardInterrupt:
        return replace(result, interrupted=True)
    return replace(result, control=found, interrupted=found.interrupted)


@dataclass(frozen=True)
class _Reader:
    model: Model
    name: str
    settings: Settings

    def _windows(self, passages: list[str]) -> Iterator[tuple[int, Window]]:
        settings = self.settings
        cutter = WindowCutter(self.model.encoder, settings.prefix, settings.suffix)
        cut = cutter.by_tokens if settings.stride_unit == "tokens" else cutter.by_characters
        return ((number, window) for number, text in enumerate(passages) for window in cut(text, settings.stride))

    def check_long_enough(self, passages: list[str], what: str) -> None:
        if next(self._windows(passages), None) is None:
            longest = max(len(self.model.encoder.with_offsets(passage)[0]) for passage in passages)
            raise WorkbenchError(
                f"The {what} is shorter than one window: its longest passage has {longest} tokens, and a window has "
                f"{self.settings.prefix} + {self.settings.suffix}. Give a longer {what}, or a shorter prefix or suffix."
            )

    def read(self, passages: list[str], label: str) -> Extraction:
        windows, interrupted = self._windows(passages), False
        rows: list[tuple[float, ...]] = []
        before = np.cumsum([0, *map(len, passages)])
        with progress(label, int(before[-1]), "character") as bar:
            try:
                with synchronised_interrupts() as check:
                    while group := list(islice(windows, _GROUP * launch.world_size())):
                        for index, scores in self._score_across_workers([window for _, window in group]):
                            number, window = group[index]
                            rows.append((number, window.start, window.end, *scores))
                            bar.update(int(before[number]) + window.end - bar.n)
                        check()
            except KeyboardInterrupt:
                if not rows:
                    raise
                interrupted = True
        table = np.array(rows).T
        (numbers, starts, ends), (log_probs, plain, greedy) = table[:3].astype(int), table[3:]
        found = log_probs, plain, greedy == 0, numbers, starts, ends
        return Extraction(self.name, self.settings, *found, passages, None, interrupted)

    def _score_across_workers(self, windows: list[Window]) -> Iterable[tuple[int, list[float]]]:
        """Yield each window's index and scores. A single process yields them as they come, so Ctrl-C loses less."""
        partition = Partition(len(windows))
        scored = self._score(partition.of(windows))
        if launch.world_size() == 1:
            return scored
        return enumerate(partition.all_gather(np.array([scores for _, scores in sorted(scored)])).tolist())

    def _score(self, windows: list[Window]) -> Iterator[tuple[int, list[float]]]:
        prefix = self.settings.prefix
        sequences = [followed_by(window.ids[:prefix], window.ids[prefix:]) for window in windows]
        task = ContinuationTask(self.model, sequences, [prefix] * len(windows), (own.ids[prefix:] for own in windows))
        task.logit_rows = 64  # decoding holds several copies of them

        def work(batch: Batch) -> tuple[Tensor, ...]:
            return task.map_logits(batch, runner.forward(self.model, batch), self._log_probs)

        for batch, found in runner.run(self.model, sequences, work, share="none"):
            yield from ((row, own.double().sum(0).tolist()) for row, own in zip(batch.rows, found, strict=True))

    def _log_probs(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[token, 3]: log-probabilities under the chosen decoding, the same without top-k, and greedy decoding."""
        temperature, top_k = self.settings.temperature, self.settings.top_k
        best, chosen = logits.max(1)
        check_finite(best)
        greedy = (chosen == targets).float().log()
        if temperature == 0:
            return greedy[:, None].expand(-1, 3)
        logits = (logits - best[:, None]) / temperature
        own = logits.gather(1, targets[:, None])[:, 0]
        plain = cut = own - logits.logsumexp(1)
        if top_k is not None and top_k < logits.shape[1]:
            least = logits.topk(top_k).values[:, -1]  # tokens that tie with the k-th stay, as in transformers
            total = logits.masked_fill_(logits < least[:, None], -torch.inf).logsumexp(1)
            cut = (own - total).where(own >= least, -torch.inf)
        return torch.stack([cut, plain, greedy], 1)
