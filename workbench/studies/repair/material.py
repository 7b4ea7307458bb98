"""The cases and text of a diagnosis, divided into what the search may see and what tests its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench import Case, Evaluation, Model, Neuron, Split, read_cases, split_cases
from workbench.studies.repair.guard import split_text
from workbench.studies.repair.moving import ask, often_has_place, place_kept, place_split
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
    split_kept,
)

ALLOWED_RISE = 0.02  # in perplexity, by default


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
        """Whether all cases have replies, which often give answers, so that an edit can be trained on those."""
        if any(case.is_sentences for case in self.split.search + self.split.validation):
            return False
        return often_has_place(self.validation_replies)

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

    validation_replies = ask(model, split.validation, "Validation replies")
    held_out_replies = ask(model, split.held_out, "Replies, unedited")
    split, moved, given_prompts = place_split(model, split, validation_replies, held_out_replies)
    if moved:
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
        keep_guard=with_wrong_answers(model, place_kept(model, keep_guard)),
        keep_test=with_wrong_answers(model, place_kept(model, keep_test)),
        guard_text=guard_text,
        test_text=test_text,
        allowed_rise=allowed_rise,
        seed=seed,
        witness=witness,
    )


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
