"""A case's answers as a tree of tokens: what they all share, and the points at which they part."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.tokens import Encoder, Tokens, shared_length
from workbench.inputs.cases import Case, Prompt
from workbench.support.errors import WorkbenchError

END = -1  # the step of an answer that stops where another goes on
Rest = tuple[int, ...]  # an answer's tokens after those that all the answers share


class Point(NamedTuple):
    """A token whose logits are read."""

    prefix: Rest  # the tokens between the shared ones and this point
    branch: int  # a branch of the sequence that passes through it
    steps: tuple[int, ...]  # the next tokens of the answers that pass through it
    wrong: tuple[int, ...]  # the places in `steps` that a wrong answer takes
    parts: bool  # whether a right and a wrong answer part here


@dataclass(frozen=True)
class TokenizedCase:
    shared: Tokens  # its branches reach every point
    correct: list[Rest]
    wrong: list[Rest]
    points: list[Point]  # the first is at the last shared token
    whole: bool = False  # whether whole answers are compared, and not only the tokens at which they part

    def route(self, answer: Rest) -> list[tuple[int, int]]:
        """(point, step), by their places, for each point that the answer passes through."""
        return [
            (at, point.steps.index(step))
            for at, point in enumerate(self.points)
            if answer[: len(point.prefix)] == point.prefix and (step := step_at(answer, point.prefix)) in point.steps
        ]


def step_at(answer: Rest, prefix: Rest) -> int:
    return answer[len(prefix)] if len(answer) > len(prefix) else END


def tokenize_case(encoder: Encoder, case: Case, prompt: Prompt | None = None, *, whole: bool = False) -> TokenizedCase:
    """`prompt` takes the place of the case's own. A case with no wrong answer has no points."""
    own, joined = encoder.with_answers(case, case.prompt if prompt is None else prompt)
    texts, count = case.rights + case.wrongs, len(case.rights)
    for text, ids in zip(texts[count:], joined[count:], strict=True):
        if ids in joined[:count]:
            same = texts[joined.index(ids)]
            raise WorkbenchError(f"The answers {same!r} and {text!r} have identical tokens. Change one.")
    compared = joined if case.wrongs else [own, *joined]
    if not (shared := shared_length(min(compared), max(compared))):
        raise WorkbenchError("The prompt merges into the answers' first token. Give a longer prompt.")
    correct, wrong = (list(dict.fromkeys(ids[shared:] for ids in side)) for side in (joined[:count], joined[count:]))
    whole = whole or case.is_sentences
    steps = _steps(correct, wrong, whole, stops=not case.is_sentences) if wrong else {}
    branches = sorted(set(steps) - {prefix[:length] for prefix in steps for length in range(len(prefix))} - {()})
    encoder.check_fits(shared, max(map(len, branches), default=0))
    points = [
        Point(prefix, next((at for at, each in enumerate(branches) if each[: len(prefix)] == prefix), 0), *own_steps)
        for prefix, own_steps in steps.items()
    ]
    sequence = Tokens(joined[0][:shared], max(shared_length(own, joined[0][:shared]), 1), 0, tuple(branches))
    return TokenizedCase(sequence, correct, wrong, points, whole)


def _steps(correct: list[Rest], wrong: list[Rest], whole: bool, stops: bool) -> dict[Rest, tuple[Rest, Rest, bool]]:
    """The last three fields of a `Point`, wherever a right and a wrong answer part, or for whole answers everywhere."""
    sides: dict[Rest, tuple[set[int], set[int]]] = {}
    for side, answers in enumerate((correct, wrong)):
        for answer in answers:
            for length in range(len(answer) + stops):
                sides.setdefault(answer[:length], (set(), set()))[side].add(step_at(answer, answer[:length]))
    found = {}
    for prefix, (right, rival) in sorted(sides.items()):
        parts = bool(right and rival) and len(right | rival) > 1
        if steps := sorted(right | rival if parts else (right | rival) - {END} if whole else ()):
            found[prefix] = tuple(steps), tuple(at for at, step in enumerate(steps) if step in rival), parts
    return found
