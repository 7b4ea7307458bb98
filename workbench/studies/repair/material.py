"""The cases and text of a diagnosis, divided into what the search may see and what tests its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench import Case, Evaluation, Model, Neuron, Split, read_cases, split_cases
from workbench.studies.repair.checks import often_answers
from workbench.studies.repair.guard import split_text
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.wrong_answers import with_wrong_answers
from workbench.toolkit import (
    Cases,
    MarginTask,
    Prompt,
    Text,
    Tokens,
    UnitIndex,
    check_disjoint,
    evaluate_cases,
    move_to_answers,
    prompt_text,
    split_kept,
)

ALLOWED_RISE = 0.02  # in perplexity, by default
_MIN_LATER = 0.25  # the share of the replies that must give their answer later, for the cases to be moved there


@dataclass(frozen=True)
class Material:
    """What a repair and its rivals are fitted and tested on. Every case of the split has a wrong answer."""

    split: Split
    validation_replies: Evaluation | None  # the unedited model's, to the validation cases as they were given
    held_out_replies: Evaluation | None
    moved: str  # a sentence on the cases that were moved to their answers, if any were
    given_prompts: dict[str, Prompt]  # by the text of a moved search case's prompt, the prompt that it had before
    keep_guard: list[Case]
    keep_test: list[Case]
    guard_text: Sequence[Tokens]
    test_text: Sequence[Tokens]
    allowed_rise: float  # in the perplexity of the test text
    seed: int
    witness: Repair  # of any one neuron. Its fingerprint identifies the model even if the search finds nothing

    @property
    def gives_answers(self) -> bool:
        """Whether the model replies with answers, so that an edit can be trained to give the right ones."""
        return self.validation_replies is not None and often_answers(self.validation_replies)

    @property
    def allowed_guard_rise(self) -> float:
        """Fitting gets half of the allowed rise, since it overfits the guard text and other text may suffer more."""
        return self.allowed_rise / 2


def prepare_material(
    model: Model,
    cases: Cases | Split,
    *,
    keep: Cases | None,
    text: Text | None,
    text_tokens: int,
    allowed_rise: float,
    seed: int,
    report: Callable[[str], None],
) -> Material:
    """Checks and splits all the input. Only then does the model run, to find its answers."""
    witness = Repair.of(model, [UnitIndex(model, Neuron).unit(0)])
    split = _read_split(model, cases, seed)
    all_cases = [*split.search, *split.validation, *split.held_out]
    keep_guard: list[Case] = []
    keep_test: list[Case] = []
    if keep is not None:
        keep_guard, keep_test = split_kept(keep, all_cases, seed)
        _check_tokens(model, keep_guard + keep_test)
    guard_text, test_text = split_text(model, text, text_tokens)

    validation_replies = _ask(model, split.validation, "Validation replies")
    held_out_replies = _ask(model, split.held_out, "Replies, unedited")
    moved = ""
    given_prompts = {}
    if validation_replies and _answers_later(validation_replies):
        replies = [_ask(model, split.search, "Finding the answers"), validation_replies, held_out_replies]
        given = split.search
        split, moved = _move(split, replies)
        given_prompts = {
            prompt_text(new.prompt): old.prompt for old, new in zip(given, split.search, strict=True) if old.prompt
        }
        report(moved)

    n_incomplete = sum(case.wrong is None for part in split for case in part)
    if n_incomplete:
        report(f"{n_incomplete} cases have no wrong answer, so theirs are taken from what the model says.")
    return Material(
        split=Split(*(with_wrong_answers(model, part) for part in split)),
        validation_replies=validation_replies,
        held_out_replies=held_out_replies,
        moved=moved,
        given_prompts=given_prompts,
        keep_guard=with_wrong_answers(model, keep_guard),
        keep_test=with_wrong_answers(model, keep_test),
        guard_text=guard_text,
        test_text=test_text,
        allowed_rise=allowed_rise,
        seed=seed,
        witness=witness,
    )


def _ask(model: Model, cases: list[Case], label: str) -> Evaluation | None:
    """Pairs of sentences have no replies."""
    asked = [case for case in cases if not case.is_sentences]
    return evaluate_cases(model, asked, label=label) if asked else None


def _answers_later(replies: Evaluation) -> bool:
    """Whether the model says other words before its answer.

    After plain text or a prefill, a few replies do so by chance, and their words may change which answer is right.
    """
    later = [
        case for case, moved in zip(replies.cases, move_to_answers(replies), strict=True) if moved.prompt != case.prompt
    ]
    return len(later) >= _MIN_LATER * len(replies.cases) or any(not case.is_continued for case in later)


def _move(split: Split, replies_by_part: list[Evaluation | None]) -> tuple[Split, str]:
    """The cases at their answers, and a sentence about them."""
    parts = []
    n_moved = 0
    for part, replies in zip(split, replies_by_part, strict=True):
        if replies is None:
            parts.append(part)
            continue
        moved = move_to_answers(replies)
        n_moved += len(moved) - len(moved.stayed)
        in_order = iter(moved)
        parts.append([case if case.is_sentences else next(in_order) for case in part])
    n_cases = sum(map(len, split))
    sentence = f"{n_moved} of {n_cases} cases are measured where the model's own reply gives its answer."
    if n_moved < n_cases:
        sentence += " The others stay where their prompts end, as their replies have no such place."
    return Split(*parts), sentence


def _read_split(model: Model, cases: Cases | Split, seed: int) -> Split:
    if not isinstance(cases, Split):
        listed = read_cases(cases)
        _check_tokens(model, listed)  # before the split, so that an error names the right row
        return split_cases(listed, seed=seed)
    split = Split(*map(read_cases, cases))
    for part in split:
        _check_tokens(model, part)
    check_disjoint(split)
    return split


def _check_tokens(model: Model, cases: list[Case]) -> None:
    """Fails on a case that the model cannot read, such as one that is longer than its context."""
    MarginTask(model, cases, right_alone=True)
