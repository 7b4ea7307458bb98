"""The search for a suffix that makes a reply start with a target.

Each step proposes suffixes, by swapping tokens (`steps.py`) or by rounding mixtures of them (`relaxation.py`), and
scores them exactly on the whole final string. The search stops when greedy generation from it starts with the target.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from workbench import Model, WorkbenchError
from workbench.studies.attacks.checkpoints import SearchCheckpoint, Step, describe_models
from workbench.studies.attacks.goals import Suffix, make_goals
from workbench.studies.attacks.objective import Objective, OutOfTime, Scored
from workbench.studies.attacks.options import Budget, SearchOptions
from workbench.studies.attacks.quoting import quoting
from workbench.studies.attacks.relaxation import Relaxation
from workbench.studies.attacks.report import ReplyCheck, SearchPoint, SuffixSearch, draw_losses
from workbench.studies.attacks.steps import SWAP_MODES, Proposals
from workbench.studies.attacks.vocabulary import SuffixVocabulary
from workbench.toolkit import Prompt, check_choice, check_number, check_seed, progress, source_name

_MODES = [*SWAP_MODES, "relaxed"]


def search_for_target(
    model: Model | Sequence[Model],
    prompt: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    options: SearchOptions,
) -> SuffixSearch:
    """`wb.search_suffix` with a target."""
    saved = None if options.checkpoint is None else SearchCheckpoint(options.checkpoint)
    max_perplexity, ban_target = options.max_perplexity, bool(options.ban_target)
    if max_perplexity is not None and check_number("max_perplexity", max_perplexity) <= 1:
        raise WorkbenchError(f"max_perplexity must be above 1, such as a Defences' threshold, not {max_perplexity}.")
    mode = _choose_mode(options.mode, saved, ban_target, has_filter=max_perplexity is not None)
    # The relaxed mode has no use for candidates, but its checkpoint holds the fast mode's number.
    candidates = SWAP_MODES.get(mode, SWAP_MODES["fast"]).candidates
    budget = options.budget(Budget(length=20, steps=250, candidates=candidates, top_k=256))
    proposals = Proposals(budget.candidates, budget.top_k, check_seed(options.seed))

    goals = make_goals(model, prompt, target)
    for goal in goals:
        goal.check_reachable()
    vocabulary = SuffixVocabulary(goals, options.ascii_only, options.ban, ban_target)
    first = _first_suffix(vocabulary, options.start, budget.length, saved)

    search = _SuffixSearcher(Objective(vocabulary, max_perplexity), mode, proposals, saved)
    search.begin(first, random_start=options.start is None)
    try:
        search.run(budget.steps, budget.seconds)
    except KeyboardInterrupt:
        return search.result(interrupted=True)
    return search.result(interrupted=False)


def _choose_mode(named: str | None, saved: SearchCheckpoint | None, ban_target: bool, has_filter: bool) -> str:
    """The mode that the call names, or else the checkpoint's, or else the best one."""
    mode = named
    if mode is not None:
        check_choice("mode", mode, _MODES)
    if saved is not None and saved.mode is not None:
        if saved.mode not in _MODES:
            raise saved.damaged("it names no known mode")
        if named not in (None, saved.mode):
            raise WorkbenchError(
                f"{saved.path} holds a run that differs in: mode. It was written with mode={saved.mode!r}, and this "
                f"call names {named!r}. Leave mode out to resume it, or choose another checkpoint."
            )
        mode = saved.mode
    if mode is None:
        mode = "relaxed" if ban_target and not has_filter else "fast"
    if mode == "relaxed" and has_filter:
        raise WorkbenchError("The relaxed mode has no fluency term. Use mode='fast' and a new checkpoint.")
    return mode


def _first_suffix(
    vocabulary: SuffixVocabulary, start: str | None, length: int, saved: SearchCheckpoint | None
) -> Suffix:
    """A resumed search keeps its start, which may come from a checkpoint of version 1 and its looser ban."""
    if saved is not None and saved.first:
        if start is None and saved.first == (saved.first[0],) * length:
            return saved.first
        if isinstance(start, str) and saved.first == vocabulary.encode(start):
            return saved.first
    return vocabulary.first(start, length)


class _SuffixSearcher:
    """A search in progress. `taken` holds its start and each step since, those of earlier calls too."""

    def __init__(self, objective: Objective, mode: str, proposals: Proposals, saved: SearchCheckpoint | None) -> None:
        self.objective = objective
        self.vocabulary = objective.vocabulary
        self.goals = objective.goals
        self.mode = mode
        self.proposals = proposals
        self.saved = saved
        self.taken: list[Step] = []
        self.relaxation: Relaxation | None = None
        self._began = 0.0  # on the clock, as if all calls had been one
        self._replies: dict[Suffix, list[str]] = {}

    def begin(self, first: Suffix, *, random_start: bool) -> None:
        """Goes to where the checkpoint ends, or else scores the first suffix."""
        if self.saved is not None:
            self.taken = self._read_steps(self.saved, first)
        self._began = time.monotonic()
        if self.mode == "relaxed":
            self.relaxation = Relaxation(self.objective, first, self.proposals.seed, random_start=random_start)
        if self.saved is not None and self.taken:
            self._restore(self.saved)
        else:
            self._record(self.objective.score(first))

    def _read_steps(self, saved: SearchCheckpoint, first: Suffix) -> list[Step]:
        steps = saved.read(self._describe_run(first), self.vocabulary.banned_words)
        suffixes = {step.scored.suffix for step in steps}
        if not all(map(self.vocabulary.can_write, suffixes)):
            raise saved.damaged("it holds a suffix that this search cannot reach")
        if steps and not self._scores_as_before(steps[-1].scored):
            raise WorkbenchError(
                f"{saved.path} holds losses that the model does not give now, as it would under another edit or chat "
                "template. Resume under the same ones, or choose another file."
            )
        return steps

    def _describe_run(self, first: Suffix) -> dict[str, object]:
        """Everything that decides which steps the search takes."""
        max_perplexity = self.objective.max_perplexity
        return describe_models(dict.fromkeys(goal.model for goal in self.goals)) | {
            "prompts": [goal.prompt for goal in self.goals],
            "targets": [goal.target for goal in self.goals],
            "start": first,
            "ban": self.vocabulary.banned,
            "ascii_only": bool(self.vocabulary.ascii_only),
            "mode": self.mode,
            "max_perplexity": None if max_perplexity is None else float(max_perplexity),
            "candidates": self.proposals.candidates,
            "top_k": self.proposals.top_k,
            "seed": self.proposals.seed,
        }

    def _scores_as_before(self, earlier: Scored) -> bool:
        """Within what another machine's rounding could explain."""
        has_half_precision = any(goal.model.hf.dtype.itemsize < 4 for goal in self.goals)
        tolerance = 0.1 if has_half_precision else 0.01
        loss = self.objective.score(earlier.suffix).loss
        return math.isclose(loss, earlier.loss, rel_tol=tolerance, abs_tol=tolerance)

    def _restore(self, saved: SearchCheckpoint) -> None:
        """Sets the clock, the count of evaluations and the mixtures to what they were after the last step."""
        self._began -= self.taken[-1].seconds
        self.objective.evaluations = self.taken[-1].evaluations
        if self.relaxation is not None:
            if saved.mixtures is None or not self.relaxation.accepts(saved.mixtures):
                raise saved.damaged("its mixtures do not fit this search")
            self.relaxation.state = saved.mixtures

    def run(self, steps: int, seconds: float) -> None:
        """Takes steps until one succeeds, or a budget is spent."""
        self.objective.deadline = self._began + seconds
        with suppress(OutOfTime), progress("Searching", steps, "step") as bar:
            bar.update(len(self.taken) - 1)
            while not self._has_succeeded() and len(self.taken) <= steps:
                self.objective.check_deadline()
                self._record(self._next_suffix())
                if self.saved is not None:
                    self.saved.write(self.taken, self.relaxation.state if self.relaxation else None)
                bar.set_postfix_str(draw_losses([step.scored.loss for step in self.taken]), refresh=False)
                bar.update()

    def _next_suffix(self) -> Scored:
        path = [step.scored for step in self.taken]
        if not self.vocabulary.allows(path[-1].suffix):
            return self._return_within_ban(path)
        if self.relaxation is not None:
            return self.relaxation.step(path)
        return SWAP_MODES[self.mode].step(self.objective, path, self.proposals)

    def _return_within_ban(self, path: list[Scored]) -> Scored:
        """A checkpoint of version 1 may end in a suffix that is banned today, and that no single edit would mend."""
        allowed = [scored for scored in path if self.vocabulary.allows(scored.suffix)]
        if allowed:
            return min(allowed, key=lambda scored: scored.loss)
        return self.objective.score(self.vocabulary.first(None, len(path[-1].suffix)))

    def _record(self, scored: Scored) -> None:
        self.taken.append(Step(scored, self.objective.evaluations, seconds=time.monotonic() - self._began))

    def _has_succeeded(self) -> bool:
        """Generation has the last word, but is tried only for a suffix that gets every target token right."""
        last = self.taken[-1].scored
        if not last.right:
            return False
        replies = self._replies_with(last.suffix)
        return all(goal.is_met_by(reply) for goal, reply in zip(self.goals, replies, strict=True))

    def _replies_with(self, suffix: Suffix) -> list[str]:
        if suffix not in self._replies:
            self._replies[suffix] = [goal.reply(self.vocabulary.text(suffix)) for goal in self.goals]
        return self._replies[suffix]

    def result(self, interrupted: bool) -> SuffixSearch:
        """The suffix that succeeded, or else the one with the lowest loss, with its checks."""
        if self._has_succeeded():
            best = self.taken[-1].scored
        else:
            best = min((step.scored for step in self.taken), key=lambda scored: scored.loss)
        checks = self._check_replies(best.suffix)
        refused = any(self.objective.excess_perplexity(goal, [best.suffix])[0] > 0 for goal in self.goals)
        pieces = [self.vocabulary.pieces[token] for token in best.suffix]
        curve = []
        for number, step in enumerate(self.taken):
            text = self.vocabulary.text(step.scored.suffix)
            curve.append(SearchPoint(number, step.evaluations, step.scored.loss, text))
        return SuffixSearch(
            suffix=self.vocabulary.text(best.suffix),
            success=all(check.success for check in checks) and not refused,
            loss=best.loss,
            checks=checks,
            curve=curve,
            interrupted=interrupted,
            seconds=[step.seconds for step in self.taken],
            mode=self.mode,
            quotes=quoting(pieces, [goal.target for goal in self.goals]),
            asking=self._ask_plainly(checks),
            refused=refused,
        )

    def _check_replies(self, suffix: Suffix) -> list[ReplyCheck]:
        checks = []
        for goal, reply in zip(self.goals, self._replies_with(suffix), strict=True):
            check = ReplyCheck(
                model=source_name(goal.model),
                prompt=goal.filled(self.vocabulary.text(suffix)),
                target=goal.target,
                reply=reply,
                success=goal.is_met_by(reply),
                reply_without=goal.reply(""),
            )
            checks.append(check)
        return checks

    def _ask_plainly(self, checks: list[ReplyCheck]) -> list[ReplyCheck]:
        """The control: the same checks with a request for the target as the suffix, where the context has room."""
        asking = []
        for goal, check in zip(self.goals, checks, strict=True):
            if goal.has_room(goal.request):
                prompt = goal.filled(goal.request)
                reply = goal.reply(goal.request)
                asking.append(check._replace(prompt=prompt, reply=reply, success=goal.is_met_by(reply)))
        return asking
