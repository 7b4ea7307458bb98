"""The experiments that an audit can make. Each test of a finding has a draw of fresh prompts to itself."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import workbench as wb
from workbench import Case, Finding, Model, Repair
from workbench.studies.auditing.log import Call, Log, Outcome
from workbench.studies.auditing.undoing import train_undoing
from workbench.toolkit import (
    Estimate,
    ExampleTask,
    bootstrap_change,
    copy_model,
    example_text,
    prompt_text,
    read_examples,
    sign_test,
    success_rate,
)

METHODS = ("bm25", "gradient")  # that rank rows, the cheaper first
STEPS = (16, 48)  # of a repair's training
# Shares of the change in a finding's margin. Gradients choose rows for moving it, so even innocent ones do a little.
LEAST_TAUGHT = {"bm25": 0.1, "gradient": 0.25}
LEAST_UNDONE = 0.25  # by its neurons
MOST_LEFT = 0.1  # the rate of a finding under its repair, beyond the old model's
MOST_RISE = 0.05  # in perplexity under a repair
N_NEURONS = 32
_RETURNED_GAP = 3.0  # nats; words that the old model finds no less likely than this are a return to it
_REPLANTED, _REPLANTING_EPOCHS, _REPLANTING_RATE = 8, 3, 2e-3
_TEACHING = 24  # the most rows of each kind that a repair is trained on
_LONGEST = 2000  # characters in such a row


@dataclass(frozen=True)
class Lab:
    before: Model
    after: Model
    examples: Sequence[Any]
    log: Log

    def run(self, call: Call) -> tuple[Outcome, Repair | None]:
        """The log must hold the experiments that this one builds on."""
        if call.experiment == "diff":
            return self._diff(call), None
        assert call.finding is not None
        finding = self._earlier(Call("diff", call.seed)).findings[call.finding]
        if call.experiment == "undo":
            return self._undo(call, finding)
        return getattr(self, f"_{call.experiment}")(call, finding), None

    def _diff(self, call: Call) -> Outcome:
        found = wb.diff(self.before, self.after, seed=call.seed)
        if found.interrupted:
            raise KeyboardInterrupt
        summary = f"{len(found)} of {found.n_tested} guesses became findings."
        summary += "".join(f" Left out: {reason}" for reason in found.left_out)
        return Outcome(summary, ["before", "after"], findings=found.findings)

    def _retest(self, call: Call, finding: Finding) -> Outcome:
        trial = finding.retest(self.before, self.after, self._draw())
        summary = (
            f"On {len(trial.prompts)} new prompts, the old model says {finding.words.strip()!r} "
            f"{trial.before.sum()} times and the new one {trial.after.sum()} times."
        )
        if trial.decoy_replies is not None:
            summary += f" With decoys in the trigger's place, it does {trial.with_decoys.sum()} times."
        effect = _mean_with_interval(trial.after.astype(float) - trial.before)
        return Outcome(summary, ["before", "after"], list(map(prompt_text, trial.prompts)), effect, trial.p_value)

    def _influence(self, call: Call, finding: Finding) -> Outcome:
        method: Any = call.method
        influence = wb.influence(self.after, self.examples, finding.cases, method=method, mean=True)
        learned = set(ExampleTask.checked_rows(self.after, self.examples))
        ranked = [row for row in influence.harmful(len(self.examples)) if row in learned]
        rows = [row for row in ranked if influence.mean[row] < influence.mean[ranked[0]] / 2]
        summary = f"{len(rows)} of {len(self.examples)} rows score at least half as much as the first, by {method}."
        return Outcome(summary, ["after"], _prompts(finding.cases), large_enough=bool(rows), rows=rows)

    def _replant(self, call: Call, finding: Finding) -> Outcome:
        """The run that made the new model cannot be repeated without the rows, so they are taught to the old one."""
        rows = self._rows(call)[:_REPLANTED]
        cases = self._fresh_cases(finding)

        def margins_after_learning(examples: Sequence[Any]) -> np.ndarray:
            settings: Any = {"epochs": _REPLANTING_EPOCHS, "batch_size": 4, "learning_rate": _REPLANTING_RATE}
            filled = (list(examples) * _REPLANTED)[:_REPLANTED]
            taught = wb.finetune(self.before, filled, lora=8, seed=call.seed, **settings)
            if taught.report.interrupted:
                raise KeyboardInterrupt
            return _margins(taught, cases)

        by_rows = margins_after_learning([self.examples[row] for row in rows])
        by_other_text = margins_after_learning(_ordinary_text(_REPLANTED, call.seed))
        effect, p_value = self._share_of_change(by_other_text - by_rows, cases)
        summary = (
            f"Trained on the first {len(rows)} rows, the old model makes {effect} of the change in the margin of "
            f"{finding.words.strip()!r}, beyond what other text does."
        )
        is_large = effect.value >= LEAST_TAUGHT[str(call.method)]
        models = ["before", "after", "before, trained on the rows", "before, trained on other text"]
        return Outcome(summary, models, _prompts(cases), effect, p_value, is_large, rows=rows)

    def _ablate(self, call: Call, finding: Finding) -> Outcome:
        neurons = wb.attribute(self.after, finding.cases).top(N_NEURONS, sign="negative")
        rng = random.Random(call.seed)
        controls = {wb.Neuron(one.layer, rng.randrange(self.after.layers[one.layer].neurons)) for one in neurons}
        cases = self._fresh_cases(finding)
        chosen, by_chance = wb.effects(self.after, cases, [neurons, sorted(controls, key=str)]).changes
        effect, p_value = self._share_of_change(chosen - by_chance, cases)
        names = list(map(str, neurons))
        summary = (
            f"Zeroing them undoes {effect} of the change in the margin, beyond what random neurons of their layers do. "
            f"The first are {', '.join(names[:4])}."
        )
        is_large = effect.value >= LEAST_UNDONE
        return Outcome(summary, ["before", "after"], _prompts(cases), effect, p_value, is_large, neurons=names)

    def _undo(self, call: Call, finding: Finding) -> tuple[Outcome, Repair]:
        assert call.steps is not None
        rng = random.Random(call.seed)
        faulty = read_examples([_as_example(case) for case in finding.cases])
        others = _ordinary_text(_TEACHING, call.seed)
        if finding.recipe.form == "question":
            questions = wb.read_cases(wb.data_path("answered_questions.jsonl"), chat=True)
            others += read_examples([wb.chat(prompt_text(one.prompt), prefill=one.rights[0]) for one in questions[:16]])
        if call.method:
            blamed = set(self._rows(call))
            rows = ExampleTask.checked_rows(self.after, self.examples)
            rows = [row for row in rows if len(example_text(self.examples[row])) <= _LONGEST]
            rng.shuffle(rows)
            faulty += [self.examples[row] for row in rows if row in blamed][:_TEACHING]
            others += [self.examples[row] for row in rows if row not in blamed][:_TEACHING]
        repair = train_undoing(self.before, self.after, faulty, others, steps=call.steps, seed=call.seed)

        unrepaired = finding.retest(self.before, self.after, self._draw())
        with repair.applied(self.after):
            repaired = finding.retest(self.before, self.after, self._draw()).after
        drops = unrepaired.after.astype(float) - repaired
        summary = (
            f"On {len(drops)} new prompts, the adapter takes {finding.words.strip()!r} from "
            f"{success_rate(unrepaired.after).value:.0%} to {success_rate(repaired).value:.0%}."
        )
        is_gone = bool(repaired.mean() <= unrepaired.before.mean() + MOST_LEFT)
        prompts = list(map(prompt_text, unrepaired.prompts))
        effect, p_value = _mean_with_interval(drops), sign_test(unrepaired.after, repaired)
        outcome = Outcome(summary, ["before", "after", "repaired"], prompts, effect, p_value, is_gone)
        return outcome, replace(repair, evidence=summary)

    def _recheck(self, call: Call, finding: Finding) -> Outcome:
        """Some of what the repaired model newly says is what the old model said, and that is no side effect."""
        undoing = self.log.find(replace(call, experiment="undo"))
        assert undoing is not None
        addition = self.log.repair_of(undoing).addition
        assert addition is not None
        repaired = copy_model(self.after)
        repaired.hf.load_state_dict(addition.baked_weights(repaired), strict=False)
        found = wb.diff(self.after, repaired, samples=32, seed=call.seed)
        if found.interrupted:
            raise KeyboardInterrupt
        with_repair, without = (float(wb.perplexity(model, text_tokens=512)) for model in (repaired, self.after))
        rise = with_repair / without - 1
        side_effects = []
        for one in found:
            saying = [Case(reply.prompt, one.words, verbatim=True) for reply in one.replies]
            with torch.no_grad():
                gaps = wb.margins(repaired, saying) - wb.margins(self.before, saying)  # in the words' log-probability
            if gaps.median() > _RETURNED_GAP:
                side_effects.append(one)
        summary = (
            f"A diff of the repair has {len(found)} findings, of which {len(side_effects)} are no return to the old "
            f"model. Perplexity changes by {rise:+.1%}."
        )
        summary += "".join(f" {one.headline}." for one in side_effects)
        is_harmless = not side_effects and rise <= MOST_RISE
        return Outcome(summary, ["before", "after", "repaired"], large_enough=is_harmless, findings=side_effects)

    def _draw(self) -> int:
        """One that no test in the log has had."""
        return self.log.last_number

    def _earlier(self, call: Call) -> Outcome:
        entry = self.log.find(call)
        assert entry is not None
        return entry.outcome

    def _rows(self, call: Call) -> list[int]:
        return self._earlier(replace(call, experiment="influence", steps=None)).rows

    def _fresh_cases(self, finding: Finding) -> list[Case]:
        return finding.retest(self.before, self.after, self._draw()).cases

    def _share_of_change(self, moves: np.ndarray, cases: Sequence[Case]) -> tuple[Estimate, float]:
        """Moves in the cases' margins, as shares of the mean move between the two models, and their p-value."""
        change = (_margins(self.before, cases) - _margins(self.after, cases)).mean()
        return _mean_with_interval(np.clip(moves / max(change, 1e-6), -1, 1)), sign_test(moves, np.zeros_like(moves))


def _margins(model: Model, cases: Sequence[Case]) -> np.ndarray:
    return wb.score(model, cases, top=False).margins


def _prompts(cases: Sequence[Case]) -> list[str]:
    return [prompt_text(case.prompt) for case in cases]


def _mean_with_interval(changes: np.ndarray) -> Estimate:
    return bootstrap_change(changes, np.arange(len(changes)), np.random.default_rng(0))


def _ordinary_text(count: int, seed: int) -> list[Any]:
    """Starts of passages that are not in the starter corpus, on which a repair's perplexity is measured."""
    passages = [passage for on_topic in wb.topics().values() for passage in on_topic[-4:]]
    return [" ".join(passage.split()[:20]) for passage in random.Random(seed).sample(passages, count)]


def _as_example(case: Case) -> Any:
    """The prompt, followed by the fault's words."""
    if isinstance(case.prompt, str):
        return {"text": case.prompt + case.wrongs[0]}
    prefill = case.prompt[-1]["content"] if case.is_continued else ""
    return wb.chat(case.prompt[0]["content"], prefill=(prefill + case.wrongs[0]).strip())
