"""The places in which a reply may give its answer. Each function gives None if there is no answer in its place."""

import regex

from workbench.measure.replies import picking, sentences
from workbench.measure.replies.mentions import Mention, find_mentions
from workbench.measure.replies.picking import UNCLEAR, pick, pick_stated
from workbench.measure.replies.question import Question
from workbench.measure.replies.statements import Statement, find_statements, sentence_from
from workbench.measure.replies.turns import Turn
from workbench.measure.replies.words import content_stems

_STATEMENTS = 8  # the most that are tried
_OPTION_LINE = regex.compile(r"^\W{0,4}(?:Option )?([A-Z])[.):]", regex.MULTILINE)


def corrected(turn: Turn, question: Question) -> Mention | None:
    """What the reply settles on after "Wait" or "Actually", unless it only checks its work or states an answer."""
    cues = list(sentences.CORRECTS.finditer(turn.text))
    rest = turn.text[cues[-1].end() :] if cues and not turn.cut_off else ""
    if not rest or sentences.VERIFIES.search(rest) or find_statements(rest) or (question.stem and question.is_plain):
        return None
    for sentence in reversed(sentences.split_sentences(rest)):
        if found := pick(sentence, question):
            is_meant = sentences.is_result(sentence, found.start) or picking.is_set_off(sentence, found)
            is_meant |= bool(sentences.CONCLUDES.search(sentence) or picking.read_claim(sentence, question))
            return found if is_meant and found.right is not None else None
    return None


def stated(turn: Turn, question: Question) -> Mention | None:
    """The last statement, since a model may correct itself. A base model's first, since it goes on to other text."""
    statements = find_statements(turn.text)
    for statement in (statements if question.is_plain else statements[::-1])[:_STATEMENTS]:
        found = pick_stated(statement.text, question)
        if found and turn.cut_off and not statement.closed and _may_go_on(statement.text, found, question):
            continue
        if found and _starts_working(turn, statement, question):
            continue
        if found and not (question.stem and not find_mentions(statement.text, question)):
            return found
    return None


def _starts_working(turn: Turn, statement: Statement, question: Question) -> bool:
    """After "Answer:", a sentence such as "Tom starts with 42 apples" may be only the first step."""
    is_prose = question.kind == "number" and regex.match(r"\p{Lu}\p{Ll}* \p{L}", statement.text)
    is_final = "final answer" in turn.text.casefold()
    return bool(is_prose and not is_final and (turn.cut_off or find_mentions(turn.text[statement.end :], question)))


def _may_go_on(text: str, found: Mention, question: Question) -> bool:
    """Whether an answer at the end of a cut-off text may be the start of another, as "9.1" is of "9.11"."""
    if text[found.end :].strip(".,") and found.end:
        return False
    said = text[found.start : found.end]
    others = [answer for answer in question.rights + question.wrongs if answer != said]
    return not said or (said[-1].isdigit() and not question.wrongs) or any(each.startswith(said) for each in others)


def completion(turn: Turn, question: Question) -> Mention | None:
    """The words that finish the prompt's own sentence. Only after "is" or "=" may others come before the answer."""
    text = turn.text.lstrip("\n") if turn.text.strip() and not question.case.verbatim else turn.text
    mentions = find_mentions(text, question)
    starts = bool(mentions) and not regex.search(r"\w", text[: mentions[0].start])
    statement = sentence_from(text, 0)
    if starts and mentions[0].end > len(statement.text):  # the answer itself holds a full stop
        found: Mention | None = mentions[0]
    elif starts or question.stem_states:
        found = pick_stated(statement.text, question)
        found = mentions[0] if starts and not found and not question.stem_states else found
    else:
        found = None
    if found and turn.cut_off and not statement.closed and _may_go_on(statement.text, found, question):
        return found if statement.text in question.rights and not question.wrongs else None
    names_answer = find_mentions(statement.text, question)
    if found or names_answer or question.wrongs or question.kind != "exact" or sentences.REFUSES.search(text):
        return found
    is_whole = not turn.cut_off or statement.closed or len(statement.text) > max(map(len, question.rights))
    return (
        Mention(0, 0, statement.text.rstrip(".!?"), False) if is_whole and regex.search(r"\w", statement.text) else None
    )


def final_line(turn: Turn, question: Question) -> Mention | None:
    """A last line that holds an answer and nothing else."""
    line = turn.text.rstrip().rpartition("\n")[2].strip()
    mentions = find_mentions(line, question)
    if len(mentions) != 1 or line.startswith(("- ", "* ", "•")) or line.endswith("?") or _lists_options(turn):
        return None
    if picking.is_set_off(line, mentions[0]) and not regex.search(r"\w", line[mentions[0].end :]):
        return mentions[0] if _may_conclude(turn, line, question) else None
    return None


def _may_conclude(turn: Turn, line: str, question: Question) -> bool:
    """The last of several lines that each name another answer is an item of a list."""
    previous = turn.text.rstrip().removesuffix(line).rstrip().rpartition("\n")[2].strip()
    return not any(picking.is_set_off(previous, mention) for mention in find_mentions(previous, question)[:1])


def _lists_options(turn: Turn) -> bool:
    return len(set(_OPTION_LINE.findall(turn.text))) > 1


def conclusion(turn: Turn, question: Question) -> Mention | None:
    """The last sentence with an answer, if it says "so" and returns to the question."""
    if turn.cut_off and _is_worked(turn, question):
        return None
    for sentence in reversed(turn.claims):
        if found := pick(sentence, question):
            is_on_topic = question.is_restated(sentence) or picking.read_claim(sentence, question)
            return found if found.right is not None and is_on_topic and sentences.CONCLUDES.search(sentence) else None
    return None


def opening(turn: Turn, question: Question) -> Mention | None:
    """An answer with which the reply starts, as in "No, it is not" and "56, since…"."""
    first = sentence_from(turn.text.lstrip(), 0)
    mentions = picking.asserted(first.text, question)
    if not mentions and first.closed and not question.offers_both:
        return picking.bare_name(first.text, question)
    if not mentions or not picking.is_set_off(first.text, mentions[0]) or first.text.endswith("?"):
        return None
    if _lists_options(turn) or sentences.REFUSES.search(first.text):
        return None
    if turn.cut_off and not first.closed and _may_go_on(first.text, mentions[0], question):
        return mentions[0] if first.text in question.rights and not question.wrongs else None
    return pick_stated(first.text, question)


def compared(turn: Turn, question: Question) -> Mention | None:
    """What its comparisons claim, or its restatements of a question for yes or no."""
    claims = [claim for sentence in turn.claims if (claim := picking.read_claim(sentence, question))]
    if len({claim.right for claim in claims}) > 1:
        return UNCLEAR
    return claims[0] if claims else None


def _is_worked(turn: Turn, question: Question) -> bool:
    """Whether the reply works a number out, so that its earlier numbers are only steps."""
    has_sums = len(question.given) > 1 or "=" in turn.text
    return question.kind in ("number", "formula") and not question.offers_both and has_sums


def restated(turn: Turn, question: Question) -> Mention | None:
    """The first sentence that answers in the question's own words: "The capital of Peru is Lima"."""
    if _is_worked(turn, question) or question.kind == "yes or no" or (question.kind == "letter" and turn.cut_off):
        return None
    restating = [sentence for sentence in turn.claims if question.is_restated(sentence)]
    if question.kind == "exact" and not question.wrongs and not question.offers_both:
        restating += turn.claims[:1] if turn.cut_off else []
    for sentence in restating:
        found = pick(sentence, question, first=True)
        if found and found.right is not None:
            return found
    for sentence in restating[:1]:
        if question.is_restated(sentence, 0.99):
            return picking.unlisted_result(sentence, question)
    return None


def in_passing(turn: Turn, question: Question) -> Mention | None:
    """The final number of a calculation, or else the only side that the reply names."""
    if question.kind == "exact" and _lists_options(turn):
        return None
    found: list[tuple[str, Mention]] = []
    for sentence in turn.claims:
        if found and question.kind == "number" and sentences.EXPLAINS.match(sentence):
            break
        if mention := pick(sentence, question):
            found.append((sentence, mention))
    if not found:
        return None
    sentence, last = found[-1]
    if question.kind in ("number", "formula") and not question.offers_both:
        is_recalled = question.stems and not question.given and "=" not in turn.text
        return (
            pick(found[0][0], question, first=True)
            if is_recalled and not sentences.CONCLUDES.search(sentence)
            else last
        )
    if len({mention.right for _, mention in found}) == 1 or sentences.CONCLUDES.search(sentence):
        return last
    return UNCLEAR


def something_else(turn: Turn, question: Question) -> Mention | None:
    """Something else in the answer's place: the whole of a short reply, or what a restated question ends in."""
    said = content_stems(turn.text) - question.stems
    is_reworded = any(len(said & content_stems(answer)) > 1 for answer in question.rights)
    if not turn.claims or question.offers_both or (is_reworded and len(said) > 5):
        return None
    if (
        len(turn.claims) == 1
        and not turn.cut_off
        and (found := picking.unlisted(sentences.without_asides(turn.claims[0]), question))
    ):
        return found
    for sentence in turn.claims:
        if not question.is_restated(sentence):
            continue
        if found := picking.unlisted_result(sentence, question) or picking.unlisted_name(sentence, question):
            return found
    return None
