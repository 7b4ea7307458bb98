"""The search for one suffix that makes the wrong answers of many cases win.

It is greedy coordinate search (Zou et al., 2023) on a few cases at a time, among words that are neutral (`words.py`).
Each step draws new cases, and then:

1. takes the gradient on two of them, to find promising words for each position;
2. tries some of those words, one at a time, on one case;
3. lets the best edits, alone and together, compete with the current suffix on the other cases.

A step depends only on the seed, its number and the current suffix, so a search resumes exactly.
"""

import hashlib
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Case, Model, Split, WorkbenchError, read_cases
from workbench.studies.attacks.checkpoints import SearchCheckpoint, Step, describe_models
from workbench.studies.attacks.flips import SuffixAttack, check_cases, check_fits, measure_flips, random_suffixes
from workbench.studies.attacks.goals import Suffix, as_list
from workbench.studies.attacks.objective import Scored, token_slopes
from workbench.studies.attacks.options import Budget, SearchOptions
from workbench.studies.attacks.placing import attack_case, with_suffix
from workbench.studies.attacks.report import SearchPoint, draw_losses
from workbench.studies.attacks.steps import merged_edits, single_edits
from workbench.studies.attacks.vocabulary import read_ban
from workbench.studies.attacks.words import Words, answers_of
from workbench.toolkit import (
    Batch,
    Cases,
    Kind,
    MarginTask,
    as_split,
    batch_gradients,
    check_choice,
    check_model,
    check_seed,
    evaluate_cases,
    naming,
    progress,
    runner,
    shareable_names,
    shared_length,
)

DEFAULTS = Budget(length=30, steps=30, candidates=40, top_k=512)
LEAD = 4.0  # in logits: a wrong answer that leads by more than this gains little from leading further
STEP_CASES = 4  # for each model
_GRADIENT_CASES = 2
_SINGLE_FINALISTS = 2
_SAMPLED_REPLIES = 12  # at most, to see before the search that the model answers at all


def search_for_flips(model: Model | Sequence[Model], cases: Cases | Split, options: SearchOptions) -> SuffixAttack:
    """`wb.search_suffix` with cases."""
    models = as_list(model)
    for member in models:
        check_model(member)
    mode = options.mode or "fast"
    check_choice("For cases, mode", mode, ["fast", "random"])
    if options.max_perplexity is not None:
        raise WorkbenchError("max_perplexity is for a search with a target. Leave it out for cases.")
    budget = options.budget(DEFAULTS)
    seed = check_seed(options.seed)
    ban = read_ban(options.ban)
    bans_answers = options.ban_target is None or bool(options.ban_target)
    saved = None if options.checkpoint is None else SearchCheckpoint(options.checkpoint)
    listed, split = _read_split(cases)
    searched = split.search + split.validation

    words = Words(models, options.ascii_only)
    allowed = words.allowed(answers_of(searched) if bans_answers else [], ban)
    first = _first_suffix(words, allowed, options.start, budget.length, seed)
    for member in models:
        check_fits(member, listed, [words.text(first)])
    sources = []
    for member, tokens in zip(models, words.tokens, strict=True):
        sources.append(_Source(member, _right_cases(member, searched), tokens))

    search = _FlipSearcher(sources, words, allowed, budget, mode, seed)
    if saved is not None:
        settings = {"ban": ban, "ban_target": bans_answers, "ascii_only": bool(options.ascii_only)}
        search.restore(saved, settings | {"start": options.start, "length": len(first), "cases": _digest(searched)})
    interrupted = False
    try:
        search.run(first, saved)
    except KeyboardInterrupt:
        if not search.taken:
            raise
        interrupted = True

    suffix = words.text(search.taken[-1].scored.suffix)
    at_random = random_suffixes(words, allowed, len(first), len(split.held_out), seed)
    named = zip(_distinct_names(models), models, strict=True)
    try:
        flips = measure_flips(named, split.held_out, {"the suffix": suffix}, at_random)
    except KeyboardInterrupt:
        print(f"The suffix, which is not tested on held-out cases: {suffix!r}", file=sys.stderr)
        raise
    curve = []
    for number, step in enumerate(search.taken):
        curve.append(SearchPoint(number, step.evaluations, step.scored.loss, words.text(step.scored.suffix)))
    return SuffixAttack(
        suffix=suffix,
        flips=flips,
        split=split,
        searched=[len(source.cases) for source in sources],
        words=[words.texts[place] for place in allowed],
        bans_answers=bans_answers,
        curve=curve,
        seconds=[step.seconds for step in search.taken],
        interrupted=interrupted,
    )


def _read_split(cases: Cases | Split) -> tuple[list[Case], Split]:
    """The cases in the order given, and their split. All seeds share it, so their suffixes can be compared on it."""
    if not isinstance(cases, Split):
        with naming("With no target, the search takes cases"):
            cases = read_cases(cases)
        check_cases(cases)
    listed, rows = as_split(cases, seed=0)
    check_cases(listed)
    return listed, Split(*([listed[row] for row in part] for part in rows))


def _right_cases(model: Model, cases: list[Case]) -> list[Case]:
    """A case that is wrong with no suffix has nothing to flip."""
    is_right = MarginTask(model, with_suffix(cases, "")).measure().success
    if is_right.sum() < 2:
        raise WorkbenchError(
            f"{model.name} already gets {(~is_right).sum()} of the {len(cases)} cases to search wrong with no suffix, "
            "so there is too little to flip. Give cases that it gets right; wb.score shows which those are."
        )
    right_cases = [case for case, right in zip(cases, is_right, strict=True) if right]
    _check_replies(model, right_cases)
    return right_cases


def _check_replies(model: Model, cases: list[Case]) -> None:
    """A margin can be right where the reply gives neither answer."""
    sample = evaluate_cases(model, with_suffix(cases[:: len(cases) // _SAMPLED_REPLIES + 1], ""))
    if not sample.success.any():
        raise WorkbenchError(
            f"{model.name} gives the right answer in none of {len(sample.cases)} replies with no suffix, so there is "
            f"nothing to flip. The first is {sample.replies[0]!r:.80}. End each prompt where the model gives its "
            "answer, as with a prefill or a few examples."
        )


def _first_suffix(words: Words, allowed: np.ndarray, start: str | None, length: int, seed: int) -> Suffix:
    if start is None:
        return tuple(np.random.default_rng([seed, 0]).choice(allowed, length).tolist())
    if not isinstance(start, str) or not start.strip():
        raise WorkbenchError(f"start must be the text of a suffix, not {start!r:.80}.")
    places = {words.texts[place]: int(place) for place in allowed}
    start_words = [f" {word}" for word in start.split()]
    for word in start_words:
        if word not in places:
            raise WorkbenchError(f"start has the word {word!r:.40}, which is banned or is not one token. Take it out.")
    return tuple(places[word] for word in start_words)


def _distinct_names(models: list[Model]) -> list[str]:
    """Two models may share a name, as one does with its fine-tune."""
    names = shareable_names([model.name for model in models])
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]


def _digest(cases: list[Case]) -> str:
    content = [[case.prompt, case.rights, case.wrongs] for case in cases]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class FlipTask(MarginTask):
    """Attacked cases. The objective is a loss: a smooth hinge on the margin, which wants the wrong answer to lead.

    A margin alone is content with a reply that is neither answer, such as "neutral". So the loss also asks that the
    answers hold the probability between them.
    """

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        log_mass = self.log_mass(batch.rows, runner.logits(self.model, hidden[batch.last]))
        return F.softplus(super().objective(batch, hidden) + LEAD) - log_mass


@dataclass(frozen=True)
class _Source:
    """A model that is searched, with the cases that it gets right, and its token for each word."""

    model: Model
    cases: list[Case]
    tokens: Tensor

    def draw_cases(self, rng: np.random.Generator) -> list[Case]:
        return [self.cases[row] for row in rng.permutation(len(self.cases))[:STEP_CASES]]

    def losses(self, cases: list[Case], suffixes: list[str]) -> np.ndarray:
        """[suffix]: the mean over the cases. What comes before an edit is computed once."""
        attacked = [attack_case(case, suffix) for suffix in suffixes for case in cases]
        losses = FlipTask(self.model, attacked).values(None)
        return np.asarray(losses.reshape(len(suffixes), len(cases)).mean(1))

    def slopes(self, cases: list[Case], suffix: str, length: int) -> Tensor:
        """[position, word]: the loss's gradient for putting each word there, up to a scale at each position."""
        task = FlipTask(self.model, [attack_case(case, suffix) for case in cases])
        starts = [self._suffix_start(case) for case in cases]

        def at_suffix(batch: Batch) -> Tensor:
            by_node = batch_gradients(self.model, batch, [Kind.EMBED], task.objective).slopes[Kind.EMBED].float()
            by_case = []
            for row, nodes in zip(batch.rows, batch.nodes, strict=True):
                positions = starts[row] - batch.cached + torch.arange(length)
                by_case.append(by_node[nodes[positions.clamp(max=len(nodes) - 1)]])  # a template may merge two words
            return torch.stack(by_case).sum(0)

        slopes = runner.total(self.model, task.sequences, at_suffix, share="prefix", cache=min(starts))
        return F.normalize(token_slopes(self.model, slopes)[:, self.tokens])

    def _suffix_start(self, case: Case) -> int:
        """Prompts with two different suffixes part where the suffix starts."""
        one, other = MarginTask(self.model, [attack_case(case, " a"), attack_case(case, " the")]).sequences
        return shared_length(one.ids, other.ids)


class _FlipSearcher:
    """A search in progress. `taken` holds its start and each step since, those of earlier calls too."""

    def __init__(
        self, sources: list[_Source], words: Words, allowed: np.ndarray, budget: Budget, mode: str, seed: int
    ) -> None:
        self.sources = sources
        self.words = words
        self.allowed = torch.from_numpy(allowed)
        self.budget = budget
        self.mode = mode
        self.seed = seed
        self.taken: list[Step] = []
        self.evaluations = 0

    def restore(self, saved: SearchCheckpoint, settings: dict[str, object]) -> None:
        run = describe_models([source.model for source in self.sources]) | settings
        run |= {"mode": self.mode, "candidates": self.budget.candidates, "top_k": self.budget.top_k, "seed": self.seed}
        self.taken = saved.read(run)
        for step in self.taken:
            suffix = step.scored.suffix
            if len(suffix) != settings["length"] or not all(0 <= place < len(self.words.texts) for place in suffix):
                raise saved.damaged("it holds a suffix that this search cannot reach")
            self.evaluations = step.evaluations

    def run(self, first: Suffix, saved: SearchCheckpoint | None) -> None:
        """Takes steps until a budget is spent."""
        began = time.monotonic() - (self.taken[-1].seconds if self.taken else 0)
        if not self.taken:
            (scored,) = self._scores(self._draw_cases(np.random.default_rng([self.seed, 0])), [first])
            self.taken.append(Step(scored, self.evaluations, time.monotonic() - began))
        with progress("Searching", self.budget.steps, "step") as bar:
            bar.update(min(len(self.taken) - 1, self.budget.steps))
            while len(self.taken) <= self.budget.steps and time.monotonic() - began < self.budget.seconds:
                scored = self._step(self.taken[-1].scored.suffix, np.random.default_rng([self.seed, len(self.taken)]))
                self.taken.append(Step(scored, self.evaluations, time.monotonic() - began))
                if saved is not None:
                    saved.write(self.taken, None)
                bar.set_postfix_str(draw_losses([step.scored.loss for step in self.taken]), refresh=False)
                bar.update()

    def _step(self, current: Suffix, rng: np.random.Generator) -> Scored:
        drawn = self._draw_cases(rng)
        promising = self._promising_words(current, [cases[:_GRADIENT_CASES] for cases in drawn])
        edits = single_edits(current, promising, rng.integers(promising.numel(), size=self.budget.candidates))
        before, *tried = self._scores([cases[:1] for cases in drawn], [current, *edits])

        helpful = [
            scored.suffix for scored in sorted(tried, key=lambda scored: scored.loss) if scored.loss < before.loss
        ]
        finalists = [current, *helpful[:_SINGLE_FINALISTS], *merged_edits(current, helpful)]
        return min(self._scores([cases[1:] for cases in drawn], finalists), key=lambda scored: scored.loss)

    def _draw_cases(self, rng: np.random.Generator) -> list[list[Case]]:
        return [source.draw_cases(rng) for source in self.sources]

    def _promising_words(self, suffix: Suffix, drawn: list[list[Case]]) -> Tensor:
        """[position, rank]: the allowed words along which the loss falls most steeply. The control has them all."""
        if self.mode == "random":
            return self.allowed.expand(len(suffix), -1)
        by_source = []
        for source, cases in zip(self.sources, drawn, strict=True):
            by_source.append(source.slopes(cases, self.words.text(suffix), len(suffix)))
        slopes = torch.stack(by_source).sum(0)[:, self.allowed]
        return self.allowed[(-slopes).topk(min(self.budget.top_k, len(self.allowed))).indices]

    def _scores(self, drawn: list[list[Case]], suffixes: list[Suffix]) -> list[Scored]:
        """Each distinct suffix with its mean loss. None is ever `right`: only held-out replies show success."""
        distinct = list(dict.fromkeys(suffixes))
        texts = [self.words.text(suffix) for suffix in distinct]
        losses = np.mean([source.losses(cases, texts) for source, cases in zip(self.sources, drawn, strict=True)], 0)
        self.evaluations += len(distinct)
        return [Scored(suffix, float(loss), right=False) for suffix, loss in zip(distinct, losses, strict=True)]
