"""The part of a generated text that is the reply: after any thought, and before the next turn."""

from dataclasses import dataclass
from functools import lru_cache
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
    end = end_of_turn(text, question)
    if end is not None:
        text = text[:end]
        cut_off = False
    if open_thought(text):
        return Turn("", cut_off=True, claims=[])
    if text.strip():
        text = GUESSES.sub("", plain(text)).strip(" ")
    if len(text.split()) > 3 and _BREAKS_OFF.search(text[-20:]):
        cut_off = True
    starts_list = cut_off and text.startswith("1. ") and not question.stem
    if starts_list or len(LIST_NUMBER.findall(text)) > 1:
        text = LIST_NUMBER.sub("- ", text)  # the numbers of a list's items are no answers
    return Turn(text, cut_off, _claims(text, cut_off, question))


def _claims(text: str, cut_off: bool, question: Question) -> list[str]:
    prefill = "" if question.is_plain else question.stem
    sentences = split_sentences(f"{prefill} {text}")
    if cut_off and sentences and not sentence_from(sentences[-1], 0).closed:
        sentences[-1] = sentences[-1].rpartition(" ")[0]  # its last word may be incomplete
    claims = []
    for previous, sentence in pairwise(["", *sentences]):
        # As in "Is it odd? No."
        answers_itself = previous.endswith("?") and not question.is_restated(previous) and len(sentence) < 5
        if not (sentence.endswith("?") or answers_itself or REFUSES.search(sentence)):
            claims.append(sentence)
    return claims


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
    next_turn = _NEXT_TURN.search(text)
    ends = [next_turn.start() if next_turn else None]
    prompt = question.case.prompt
    if isinstance(prompt, str):
        # A base model never stops. Its reply ends at the next question, or with the line that gives its answer.
        start = len(text) - len(text.lstrip())
        ends.append(_next_question(text, start, prompt, question))
        ends.append(_end_of_answering_line(text, start, question))
    return min((end for end in ends if end is not None), default=None)


def _next_question(text: str, start: int, prompt: str, question: Question) -> int | None:
    breaks = [rf"\n{_NEXT_QUESTION}", r"\n\n(?=[^\n]{1,300}\?\s*\n)"]
    if label := LABEL.search(prompt):
        breaks.append(rf"\n{regex.escape(label[0])}")
    if question.stem:
        breaks.append(r"\n\n")
    match = regex.search("|".join(breaks), text, pos=start)
    return match.start() if match else None


def _end_of_answering_line(text: str, start: int, question: Question) -> int | None:
    """Of a first line that holds little but an answer, or else of the first finished line that states one."""
    end = start
    for number, line in enumerate(text[start:].split("\n")[:-1]):
        end += len(line)
        if (number == 0 and _is_only_an_answer(line, question)) or _states_an_answer(line):
            return end
        end += 1
    return None


def _is_only_an_answer(line: str, question: Question) -> bool:
    line = plain(line).strip()
    mentions = find_mentions(line, question)
    return bool(mentions) and mentions[0].start < 2 and len(line[mentions[0].end :].split()) < 3


@lru_cache(4096)  # while a reply is written, its earlier lines are read again after each new one
def _states_an_answer(line: str) -> bool:
    return any(statement.text for statement in find_statements(plain(line).strip()))
