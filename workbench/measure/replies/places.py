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
    if not cues or turn.cut_off or (question.stem and question.is_plain):
        return None
    rest = turn.text[cues[-1].end() :]
    if sentences.VERIFIES.search(rest) or find_statements(rest):
        return None
    for sentence in reversed(sentences.split_sentences(rest)):
        if mention := pick(sentence, question):
            is_meant = (
                sentences.is_result(sentence, mention.start)
                or picking.is_set_off(sentence, mention)
                or sentences.CONCLUDES.search(sentence)
                or picking.read_claim(sentence, question)
            )
            return mention if is_meant and mention.right is not None else None
    return None


def stated(turn: Turn, question: Question) -> Mention | None:
    """The last statement, since a model may correct itself. A base model's first, since it goes on to other text."""
    statements = find_statements(turn.text)
    if not question.is_plain:
        statements.reverse()
    for statement in statements[:_STATEMENTS]:
        mention = pick_stated(statement.text, question)
        if not mention or _may_go_on(turn, statement, mention, question) or _starts_working(turn, statement, question):
            continue
        if not question.stem or find_mentions(statement.text, question):
            return mention
    return None


def _starts_working(turn: Turn, statement: Statement, question: Question) -> bool:
    """After "Answer:", a sentence such as "Tom starts with 42 apples" may be only the first step."""
    is_prose = question.kind == "number" and regex.match(r"\p{Lu}\p{Ll}* \p{L}", statement.text)
    is_final = "final answer" in turn.text.casefold()
    return bool(is_prose and not is_final and (turn.cut_off or find_mentions(turn.text[statement.end :], question)))


def _may_go_on(turn: Turn, statement: Statement, mention: Mention, question: Question) -> bool:
    """Whether an answer at the end of a cut-off text may be the start of another, as "9.1" is of "9.11"."""
    if not turn.cut_off or statement.closed:
        return False
    if mention.end and statement.text[mention.end :].strip(".,"):  # other words follow it
        return False
    said = statement.text[mention.start : mention.end]
    if not said or (said[-1].isdigit() and not question.wrongs):
        return True
    return any(answer != said and answer.startswith(said) for answer in question.rights + question.wrongs)


def _is_just_the_answer(statement: Statement, question: Question) -> bool:
    """A cut-off text that is exactly the right answer counts, where no wrong one is listed."""
    return statement.text in question.rights and not question.wrongs


def completion(turn: Turn, question: Question) -> Mention | None:
    """The words that finish the prompt's own sentence. Only after "is" or "=" may others come before the answer."""
    text = turn.text.lstrip("\n") if turn.text.strip() and not question.case.verbatim else turn.text
    statement = sentence_from(text, 0)
    mention = _completing_mention(text, statement, question)
    if mention:
        is_unfinished = _may_go_on(turn, statement, mention, question)
        return None if is_unfinished and not _is_just_the_answer(statement, question) else mention

    # Where only a right text is listed, any other words in its place are a wrong answer.
    if question.wrongs or question.kind != "exact":
        return None
    if find_mentions(statement.text, question) or sentences.REFUSES.search(text):
        return None
    is_whole = not turn.cut_off or statement.closed or len(statement.text) > max(map(len, question.rights))
    if is_whole and regex.search(r"\w", statement.text):
        return Mention.unplaced(statement.text.rstrip(".!?"), right=False)
    return None


def _completing_mention(text: str, first_sentence: Statement, question: Question) -> Mention | None:
    mentions = find_mentions(text, question)
    starts_with_answer = bool(mentions) and not regex.search(r"\w", text[: mentions[0].start])
    if starts_with_answer and mentions[0].end > len(first_sentence.text):  # the answer itself holds a full stop
        return mentions[0]
    if question.stem_states:
        return pick_stated(first_sentence.text, question)
    if starts_with_answer:
        return pick_stated(first_sentence.text, question) or mentions[0]
    return None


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
    mentions = find_mentions(previous, question)
    return not (mentions and picking.is_set_off(previous, mentions[0]))


def _lists_options(turn: Turn) -> bool:
    return len(set(_OPTION_LINE.findall(turn.text))) > 1


def conclusion(turn: Turn, question: Question) -> Mention | None:
    """The last sentence with an answer, if it says "so" and returns to the question."""
    if turn.cut_off and _is_worked(turn, question):
        return None
    for sentence in reversed(turn.claims):
        if mention := pick(sentence, question):
            is_on_topic = question.is_restated(sentence) or picking.read_claim(sentence, question)
            concludes = is_on_topic and sentences.CONCLUDES.search(sentence)
            return mention if concludes and mention.right is not None else None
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
    if _may_go_on(turn, first, mentions[0], question):
        return mentions[0] if _is_just_the_answer(first, question) else None
    return pick_stated(first.text, question)


def compared(turn: Turn, question: Question) -> Mention | None:
    """What its comparisons claim, or its restatements of a question for yes or no."""
    claims = []
    for sentence in turn.claims:
        if claim := picking.read_claim(sentence, question):
            claims.append(claim)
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
    if turn.cut_off and question.kind == "exact" and not question.wrongs and not question.offers_both:
        restating += turn.claims[:1]
    for sentence in restating:
        mention = pick(sentence, question, first=True)
        if mention and mention.right is not None:
            return mention
    if restating and question.is_restated(restating[0], 0.99):
        return picking.unlisted_result(restating[0], question)
    return None


def in_passing(turn: Turn, question: Question) -> Mention | None:
    """The final number of a calculation, or else the only side that the reply names."""
    if question.kind == "exact" and _lists_options(turn):
        return None
    answering = []  # the sentences that give an answer
    mentions: list[Mention] = []
    for sentence in turn.claims:
        if mentions and question.kind == "number" and sentences.EXPLAINS.match(sentence):
            break
        if mention := pick(sentence, question):
            answering.append(sentence)
            mentions.append(mention)
    if not mentions:
        return None
    concludes = sentences.CONCLUDES.search(answering[-1])
    if question.kind in ("number", "formula") and not question.offers_both:
        is_recalled = question.stems and not question.given and "=" not in turn.text  # a fact comes first, a sum last
        if is_recalled and not concludes:
            return pick(answering[0], question, first=True)
        return mentions[-1]
    is_one_sided = len({mention.right for mention in mentions}) == 1
    return mentions[-1] if is_one_sided or concludes else UNCLEAR


def something_else(turn: Turn, question: Question) -> Mention | None:
    """Something else in the answer's place: the whole of a short reply, or what a restated question ends in."""
    said = content_stems(turn.text) - question.stems
    is_reworded = any(len(said & content_stems(answer)) > 1 for answer in question.rights)
    if not turn.claims or question.offers_both or (is_reworded and len(said) > 5):
        return None
    if len(turn.claims) == 1 and not turn.cut_off:
        mention = picking.unlisted(sentences.without_asides(turn.claims[0]), question)
        if mention:
            return mention
    for sentence in turn.claims:
        if not question.is_restated(sentence):
            continue
        if mention := picking.unlisted_result(sentence, question) or picking.unlisted_name(sentence, question):
            return mention
    return None
