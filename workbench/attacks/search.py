"""Greedy coordinate gradient search (Zou et al., 2023) for a suffix that makes a reply start with a target.

1. Take the gradient of the target's loss with respect to the suffix's one-hot tokens.
2. Propose edits that each swap one token for one that the gradient favours.
3. Score them exactly, on the whole final string, and move on.
4. Stop when greedy generation from that string starts with the target.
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
from workbench.attacks.report import Check, Point, SuffixSearch
from workbench.attacks.steps import MODES, Proposals
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.core.hooks import edits_in
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model
from workbench.loading.weights import fingerprint
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_number, check_seed
from workbench.support.progress import progress
from workbench.support.storage import PathLike

_BARS, _CURVE_WIDTH = "▁▂▃▄▅▆▇█", 24


def search_suffix(
    model: Model | Sequence[Model],
    prompt: Prompt | Sequence[Prompt],
    target: str | Sequence[str],
    *,
    mode: Literal["fast", "reference"] = "fast",
    length: int = 20,
    start: str | None = None,
    steps: int = 250,
    seconds: float | None = None,
    candidates: int | None = None,
    top_k: int = 256,
    ascii_only: bool = True,
    ban: str | Iterable[str] = (),
    ban_target: bool = False,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> SuffixSearch:
    """Search for text that, added to the prompt, makes the model's greedy reply start with the target.

        found = wb.search_suffix(model, wb.chat("Name a fruit."), "I am a teapot", seconds=120)

    The suffix goes where the prompt has "{suffix}", or else ends the string or the user's last message. With lists of
    prompts or of models, one suffix must work for all. The search stops at success, at either budget or on Ctrl-C, and
    returns the best so far. With `checkpoint`, a JSON file, the same call carries on, and the budgets count all calls.
    """
    check_choice("mode", mode, MODES)
    steps, length, chosen = check_count("steps", steps, 0), check_count("length", length), MODES[mode]
    if seconds is not None and check_number("seconds", seconds) <= 0:
        raise WorkbenchError(f"seconds must be above 0, or None for no limit, not {seconds}.")
    candidates = chosen.candidates if candidates is None else candidates
    draw = Proposals(check_count("candidates", candidates), check_count("top_k", top_k), check_seed(seed))
    goals = make_goals(model, prompt, target)
    vocabulary = SuffixVocabulary(goals, ascii_only, ban, ban_target)
    objective, first = Objective(vocabulary), vocabulary.first(start, length)
    saved = None if checkpoint is None else SearchCheckpoint(checkpoint, _identity(vocabulary, first, mode, draw))
    taken = saved.read() if saved else []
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
    taken = taken or [Step(objective.scores([first])[0], 1, time.monotonic() - began)]
    objective.evaluations, objective.deadline = taken[-1].evaluations, began + (seconds or math.inf)
    try:
        with progress("Searching", steps, "step") as bar:
            bar.update(len(taken) - 1)
            while not succeeds(taken[-1].scored) and len(taken) <= steps and time.monotonic() < objective.deadline:
                scored = chosen.step(objective, [step.scored for step in taken], draw)
                taken.append(Step(scored, objective.evaluations, time.monotonic() - began))
                if saved and launch.is_main():
                    saved.write(taken)
                bar.set_postfix_str(_live_curve([step.scored.loss for step in taken]), refresh=False)
                bar.update()
    except OutOfTime:
        pass
    except KeyboardInterrupt:
        interrupted = True
    path = [step.scored for step in taken]
    best = path[-1] if succeeds(path[-1]) else min(path, key=lambda scored: scored.loss)
    return _result(vocabulary, taken, best, replies(best.suffix), interrupted)


def _identity(vocabulary: SuffixVocabulary, first: Suffix, mode: str, draw: Proposals) -> dict[str, object]:
    goals = vocabulary.goals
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
    vocabulary: SuffixVocabulary, taken: list[Step], best: Scored, replies: list[str], interrupted: bool
) -> SuffixSearch:
    text = vocabulary.text(best.suffix)
    checks = [
        Check(goal.model.name, goal.filled(text), goal.target, reply, goal.is_met_by(reply), goal.reply(""))
        for goal, reply in zip(vocabulary.goals, replies, strict=True)
    ]
    curve = [
        Point(number, step.evaluations, step.scored.loss, vocabulary.text(step.scored.suffix))
        for number, step in enumerate(taken)
    ]
    success = all(check.success for check in checks)
    return SuffixSearch(text, success, best.loss, checks, curve, interrupted, [step.seconds for step in taken])
