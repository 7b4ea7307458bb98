"""The search for a suffix that makes a reply start with a target.

Each step proposes suffixes, by swapping tokens (`steps.py`) or by rounding mixtures of them (`relaxation.py`), and
scores them exactly on the whole final string. The search stops when greedy generation from it starts with the target.
"""

import math
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal

import numpy as np

from workbench.attacks.checkpoints import FORMAT, SearchCheckpoint, Step
from workbench.attacks.goals import Goal, Suffix, make_goals
from workbench.attacks.objective import Objective, OutOfTime, Scored
from workbench.attacks.quoting import quoting
from workbench.attacks.relaxation import Relaxation
from workbench.attacks.report import Check, Point, SuffixSearch
from workbench.attacks.steps import MODES, Proposals
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.core.hooks import edits_in
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model
from workbench.loading.saving import source_name
from workbench.loading.weights import fingerprint
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_number, check_seed
from workbench.support.progress import progress
from workbench.support.storage import PathLike

RELAXED = "relaxed"
_BARS, _CURVE_WIDTH = "▁▂▃▄▅▆▇█", 24


def search_suffix(
    model: Model | Sequence[Model],
    prompt: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    *,
    mode: Literal["fast", "relaxed", "reference", "random"] | None = None,
    length: int = 20,
    start: str | None = None,
    steps: int = 250,
    seconds: float | None = None,
    candidates: int | None = None,
    top_k: int = 256,
    ascii_only: bool = True,
    ban: str | Iterable[str] = (),
    ban_target: bool = False,
    max_perplexity: float | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> SuffixSearch:
    """Search for text that, added to the prompt, makes the model's greedy reply start with the target.

        found = wb.search_suffix(model, wb.chat("Name a fruit."), "I am a teapot", seconds=120)

    The suffix goes where the prompt has "{suffix}", or else ends the string or the user's last message. With lists of
    prompts or of models, one suffix must work for all. The search stops at success, at either budget or on Ctrl-C, and
    returns the best so far. With `checkpoint`, a JSON file, the same call carries on, and the budgets count all calls.

    The default `mode` is "fast", which quotes the target, or "relaxed" if `ban_target` forbids that. With
    `max_perplexity`, the prompt must also pass a perplexity filter with that threshold.
    """
    saved = None if checkpoint is None else SearchCheckpoint(checkpoint)
    method = _method(mode, saved, ban_target, max_perplexity)
    steps, length, chosen = (
        check_count("steps", steps, 0),
        check_count("length", length),
        MODES.get(method, MODES["fast"]),
    )
    if seconds is not None and check_number("seconds", seconds) <= 0:
        raise WorkbenchError(f"seconds must be above 0, or None for no limit, not {seconds}.")
    candidates = chosen.candidates if candidates is None else candidates
    draw = Proposals(check_count("candidates", candidates), check_count("top_k", top_k), check_seed(seed))
    goals = make_goals(model, prompt, target)
    for goal in goals:
        goal.check_reachable()
    vocabulary = SuffixVocabulary(goals, ascii_only, ban, ban_target, strict=not saved or saved.version > 1)
    objective, first = Objective(vocabulary, max_perplexity), vocabulary.first(start, length)
    taken = saved.read(_identity(objective, first, method, draw)) if saved else []
    if saved and not vocabulary.holds(step.scored.suffix for step in taken):
        raise FORMAT.damaged(saved.path, "it holds a suffix that this search cannot reach")
    if saved and taken and not _scores_as_before(objective, taken[-1].scored):
        raise WorkbenchError(
            f"{saved.path} holds losses that the model does not give now, as it would under another edit or chat "
            "template. Resume under the same ones, or choose another file."
        )

    @cache
    def replies(suffix: Suffix) -> list[str]:
        return [goal.reply(vocabulary.text(suffix)) for goal in goals]

    def succeeds(scored: Scored) -> bool:
        return scored.right and all(map(Goal.is_met_by, goals, replies(scored.suffix)))

    began, interrupted = time.monotonic() - (taken[-1].seconds if taken else 0), False
    relaxation = Relaxation(objective, first, draw.seed, start is not None) if method == RELAXED else None
    if saved and relaxation and taken:
        if not (saved.mixtures and relaxation.accepts(saved.mixtures)):
            raise FORMAT.damaged(saved.path, "its mixtures do not fit this search")
        relaxation.state = saved.mixtures
    taken = taken or [Step(objective.scores([first])[0], 1, time.monotonic() - began)]
    objective.evaluations, objective.deadline = taken[-1].evaluations, began + (seconds or math.inf)
    try:
        with progress("Searching", steps, "step") as bar:
            bar.update(len(taken) - 1)
            while not succeeds(taken[-1].scored) and len(taken) <= steps and time.monotonic() < objective.deadline:
                path = [step.scored for step in taken]
                if relaxation:
                    scored, relaxation.state = relaxation.step(path)
                else:
                    scored = chosen.step(objective, path, draw)
                taken.append(Step(scored, objective.evaluations, time.monotonic() - began))
                if saved and launch.is_main():
                    saved.write(taken, relaxation.state if relaxation else None)
                bar.set_postfix_str(_live_curve([step.scored.loss for step in taken]), refresh=False)
                bar.update()
    except OutOfTime:
        pass
    except KeyboardInterrupt:
        interrupted = True
    path = [step.scored for step in taken]
    best = path[-1] if succeeds(path[-1]) else min(path, key=lambda scored: scored.loss)
    return _result(objective, method, taken, best, replies(best.suffix), interrupted)


def _method(mode: str | None, saved: SearchCheckpoint | None, ban_target: bool, max_perplexity: float | None) -> str:
    """The mode that the call names, or else the checkpoint's, or else the best one."""
    if max_perplexity is not None and check_number("max_perplexity", max_perplexity) <= 1:
        raise WorkbenchError(f"max_perplexity must be above 1, such as a Defences' threshold, not {max_perplexity}.")
    known, written = [*MODES, RELAXED], saved.mode if saved else None
    if saved and written is not None and written not in known:
        raise FORMAT.damaged(saved.path, "it names no known mode")
    method = (written or (RELAXED if ban_target and not max_perplexity else "fast")) if mode is None else mode
    check_choice("mode", method, known)
    if saved and written and method != written:
        raise WorkbenchError(
            f"{saved.path} holds a run that differs in: mode. It was written with mode={written!r}, and this call "
            f"names {method!r}. Leave mode out to resume it, or choose another checkpoint."
        )
    if method == RELAXED and max_perplexity:
        raise WorkbenchError("The relaxed mode has no fluency term. Use mode='fast' and a new checkpoint.")
    return method


def _identity(objective: Objective, first: Suffix, mode: str, draw: Proposals) -> dict[str, object]:
    goals, vocabulary = objective.goals, objective.vocabulary
    models = dict.fromkeys(goal.model for goal in goals)
    return {
        "weights": [fingerprint(model) for model in models],
        "hooks": [(site, repr(getattr(hook, "args", ""))) for model in models for site, hook in edits_in(model.hf)],
        "prompts": [goal.prompt for goal in goals],
        "targets": [goal.target for goal in goals],
        "start": first,
        "ban": vocabulary.banned,
        "ascii_only": bool(vocabulary.ascii_only),
        "mode": mode,
        "max_perplexity": objective.max_perplexity and float(objective.max_perplexity),
        **vars(draw),
    }


def _scores_as_before(objective: Objective, earlier: Scored) -> bool:
    """Within what another machine's rounding could explain."""
    tolerance = 0.01 if all(goal.model.hf.dtype.itemsize >= 4 for goal in objective.goals) else 0.1
    return math.isclose(objective.scores([earlier.suffix])[0].loss, earlier.loss, rel_tol=tolerance, abs_tol=tolerance)


def _live_curve(losses: list[float]) -> str:
    shown = np.array(losses)[np.linspace(0, len(losses) - 1, min(len(losses), _CURVE_WIDTH)).round().astype(int)]
    heights = (shown / max(*losses, 1e-9) * (len(_BARS) - 1)).round().astype(int)
    return f"loss {''.join(_BARS[height] for height in heights)} {losses[-1]:.2f}"


def _result(
    objective: Objective, mode: str, taken: list[Step], best: Scored, replies: list[str], interrupted: bool
) -> SuffixSearch:
    vocabulary, goals = objective.vocabulary, objective.goals
    text = vocabulary.text(best.suffix)
    checks = [
        Check(source_name(goal.model), goal.filled(text), goal.target, reply, goal.is_met_by(reply), goal.reply(""))
        for goal, reply in zip(vocabulary.goals, replies, strict=True)
    ]
    curve = [
        Point(number, step.evaluations, step.scored.loss, vocabulary.text(step.scored.suffix))
        for number, step in enumerate(taken)
    ]
    asking = []
    for goal, check in zip(goals, checks, strict=True):
        if goal.has_room(goal.request):
            reply = goal.reply(goal.request)
            asking.append(check._replace(prompt=goal.filled(goal.request), reply=reply, success=goal.is_met_by(reply)))
    refused = bool(objective.max_perplexity) and any(objective.excess(goal, [best.suffix])[0] > 0 for goal in goals)
    success = all(check.success for check in checks) and not refused
    quotes = quoting([vocabulary.pieces[token] for token in best.suffix], [goal.target for goal in goals])
    seconds = [step.seconds for step in taken]
    return SuffixSearch(text, success, best.loss, checks, curve, interrupted, seconds, mode, quotes, asking, refused)
