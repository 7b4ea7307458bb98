"""The part of a generated text that is the reply: after any thought, and before the next turn."""

from dataclasses import dataclass
from itertools import pairwise

import regex

from workbench.measure.replies.mentions import find_mentions
from workbench.measure.replies.question import LABEL, Question
from workbench.measure.replies.sentences import GUESSES, LIST_NUMBER, REFUSES, plain, split_sentences
from workbench.measure.replies.statements import find_statements, sentence_from

THOUGHTS = {  # how each kind opens and closes
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
THOUGHT_TOKENS = {*THOUGHTS, *THOUGHTS.values(), "<|channel|>", "<|message|>"}
_NEXT_TURN = regex.compile(
    r"<\|(?:im_end|im_start|eot_id|end|endoftext|end_of_text|start_header_id|return|user)\|>|</s>|<(?:end|start)_of_turn>"
    r"|(?<=\S\s{0,8})\n(?:### )?(?:User|Human|Instruction):"
)
_NEXT_QUESTION = r"(?:Q|Question|Problem):"
_BREAKS_OFF = regex.compile(r"(?:[,:=]|\b(?:and|or|but|the|of|to|then|which|because|is))\s?$")


@dataclass(frozen=True)
class Turn:
    text: str  # made plain
    cut_off: bool  # by a limit on its tokens, or in the middle of a thought or a clause
    claims: list[str]  # its sentences, other than questions and refusals


def as_turn(text: str, cut_off: bool, question: Question) -> Turn:
    text = after_thoughts(text)
    if (end := end_of_turn(text, question)) is not None:
        text, cut_off = text[:end], False
    if open_thought(text):
        return Turn("", True, [])
    text = GUESSES.sub("", plain(text)).strip(" ") if text.strip() else text
    cut_off = cut_off or (len(text.split()) > 3 and bool(_BREAKS_OFF.search(text[-20:])))
    if len(LIST_NUMBER.findall(text)) > 1 or (cut_off and text.startswith("1. ") and not question.stem):
        text = LIST_NUMBER.sub("- ", text)
    prefill = "" if question.is_plain else question.stem
    sentences = split_sentences(f"{prefill} {text}")
    if cut_off and sentences and not sentence_from(sentences[-1], 0).closed:
        sentences[-1] = sentences[-1].rpartition(" ")[0]  # its last word may be incomplete
    claims = []
    for previous, sentence in pairwise(["", *sentences]):
        answers_itself = (
            previous.endswith("?") and not question.is_restated(previous) and len(sentence) < 5
        )  # "Odd? No."
        if not (sentence.endswith("?") or answers_itself or REFUSES.search(sentence)):
            claims.append(sentence)
    return Turn(text, cut_off, claims)


def open_thought(text: str) -> str:
    """The mark of a thought that the text has opened and not closed, or nothing."""
    for opening, closing in THOUGHTS.items():
        if text.rfind(opening) > text.rfind(closing):
            return opening
    return ""


def after_thoughts(text: str) -> str:
    for closing in THOUGHTS.values():
        text = text.rpartition(closing)[2]
    return text


def end_of_turn(text: str, question: Question) -> int | None:
    """Where the reply ends, if other text follows it."""
    ends = [match.start()] if (match := _NEXT_TURN.search(text)) else []
    if isinstance(prompt := question.case.prompt, str):
        ends += _ends_of_continuation(text, prompt, question)
    return min(ends, default=None)


def _ends_of_continuation(text: str, prompt: str, question: Question) -> list[int]:
    """A base model never stops. Its reply ends at the next question, or with the line that gives its answer."""
    start = len(text) - len(text.lstrip())
    breaks = [rf"\n{_NEXT_QUESTION}", r"\n\n(?=[^\n]{1,300}\?\s*\n)"]
    if label := LABEL.search(prompt):
        breaks.append(rf"\n{regex.escape(label[0])}")
    if question.stem:
        breaks.append(r"\n\n")
    ends = [match.start()] if (match := regex.search("|".join(breaks), text, pos=start)) else []
    place = start
    for number, line in enumerate(text[start:].split("\n")[:-1]):
        place += len(line)
        line = plain(line).strip()
        mentions = find_mentions(line, question) if number == 0 else []
        is_alone = bool(mentions) and mentions[0].start < 2 and len(line[mentions[0].end :].split()) < 3
        if is_alone or any(statement.text for statement in find_statements(line)):
            return [*ends, place]
        place += 1
    return ends
