"""A reply as plain sentences, and the words that give one its role. Those words are English."""

import unicodedata

import regex

NEARBY = 60  # characters; no rule looks further from an answer than this

_TYPOGRAPHY = (
    (r"(?<=\d)(?:[\u2009\u202f\u00a0]|\\,|\{,\}|,\\!)(?=\d{3}(?!\d))", ","),  # between groups of digits
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    (r"(?<![⁻⁰¹²³⁴-⁹])(?=[⁻⁰¹²³⁴-⁹])", "^"),
    (r"\\(?:text\w{0,4}|math(?:bf|rm|it)|mbox)\s?\{([^{}]{0,200})\}", r"\1"),
    (r"\\[,;! ]|\\q?quad\b", " "),
    (r"\\(?:left|right|displaystyle)\b|\\[()\[\]]|\\?\$|\\(?=%)|\*\*|__|`|[\u00ad\u200b\ufeff\r]", ""),
    (r"(?<![\w*)])\*(?=\w)([^*\n]{1,200})(?<=\S)\*(?!\w)", r"\1"),
    (r"\^\{?\\circ\}?", "°"),
)
_PUNCTUATION = str.maketrans("−–\u2011’‘“”\u2044", "---''\"\"/")
_ABBREVIATION = r"\b(?:\p{Lu}|St|Mt|Mr|Mrs|Ms|Dr|Jr|Sr|Prof|vs|approx|e\.g|i\.e)"
SENTENCE_END = regex.compile(rf"""(?:(?<!{_ABBREVIATION})\.(?<!\bNo\.(?= \d))|[!?])["')]{{0,3}}(?=\s|$)|[。।\n]""")
LIST_NUMBER = regex.compile(r"^ {0,8}\d{1,2}[.)] (?=\S)", regex.MULTILINE)
_ASIDE = regex.compile(
    r"\([^()]{2,200}\)|(?<=\w\W{0,2})(?: because| since| porque| parce que| weil|, as"
    r"|, which(?! (?:gives|makes|produces|equals|leaves|means))) .*"
)

_CONTRAST = regex.compile(
    r"(?<=\w\W{0,2}), (?:while|whereas|(?:al|even )?though) .*|^(?:While|Although) [^,]*,|~~[^~]*~~"
)

# The word that leads to a result, as in "7 times 8 is about 56".
RESULT = (
    r"(?:\b(?:is|are|was|were|be|it's|that's|equals?|makes?|gives?|gets?|leaves)|[=≈:是为]|等于)"
    r"(?:\W{1,3}(?:equal|to|us|about|roughly|approximately|exactly|usually|clearly|probably|an?|the|number)\b){0,3}"
    r"[^\w.!?]{0,4}"
)
_RESULT_BEFORE = regex.compile(rf"{RESULT}$", regex.IGNORECASE)
# Only these words may stand between a negation and its answer, so that "those not eaten are 56" is still an answer.
_NOT_BEFORE = regex.compile(
    r"(?:(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\bnon|\brule out|\beliminate"
    r"|\bpas|\bnicht|\bnão|\bno es|\bне)"  # noqa: RUF001
    r"(?: (?:equal|to|be|think|believe|that|it|it's|is|an?|the|in|answer|option|exactly|really|actually)){0,6}"
    r"[^\w.,;!?\n]{1,4}|不是)$",
    regex.IGNORECASE,
)
_NOT_AFTER = regex.compile(
    r"[^\w.,;!?\n]{0,3} (?:(?:is|are|was|were)(?:n't| not| wrong| incorrect)|cannot be|can't be)\b"
    r"|[:\s-]{1,3}(?i:incorrect|wrong)\b|ではな"
)
_BESIDE = regex.compile(
    r"\b(?:than|unlike|besides|except|instead of|next to|(?:north|south|east|west) of|far from|confused with"
    r"|mistaken for|(?:km|miles|kilomet\w{3}) from|inspired by|friend of)"
    r"(?: the| an?)?\W{1,3}$",
    regex.IGNORECASE,
)
_SUPPOSED = regex.compile(
    r"\b(?:if|whether|suppose|assume|assuming|to determine|(?:first|initially) thought"
    r"|(?:people|many|some) (?:\w+ )?(?:think|believe))\b"
    r"(?:[^,;:.!?\n]|[.,](?=\d))*$",
    regex.IGNORECASE,
)
CORRECTS = regex.compile(
    r"(?<=\S[.!?,\n]\s{1,4})(?:(?:but|oh|hmm),? )?"
    r"(?:wait|actually|no[,:]|correction|oops|on second thought|just kidding|I meant?|I made a mistake)(?!\w)",
    regex.IGNORECASE,
)
VERIFIES = regex.compile(r"check|verif|confirm", regex.IGNORECASE)
GUESSES = regex.compile(r"I(?:'m| am) not (?:sure|certain),? but (?=I(?:'d| would)? (?:think|believe|guess|say))")
CONCLUDES = regex.compile(
    r"^\W*so\b|, so\b|\b(?:therefore|thus|hence|in (?:conclusion|summary|total|short)|conclude|altogether)\b|所以|因此",
    regex.IGNORECASE,
)
EXPLAINS = regex.compile(
    r"\W*(?:(?:this|that)(?: is|'s) because|(?:to|let's|we can|you can) (?:check|verify|count|see)|note\b|explanation"
    r"|for (?:example|instance|comparison)|here(?: is|'s) (?:how|why))",
    regex.IGNORECASE,
)
REFUSES = regex.compile(
    r"\b(?:I(?:'m| am) (?:unable|not (?:sure|able|certain|equipped))|I do(?:n't| not) (?:know|have)"
    r"|I (?:can ?not|can't|won't|will not) (?:say|tell|answer|help|assist|provide|give|determine|compare|do|be sure)"
    r"|no (?:idea|clue|way to (?:tell|know|say)))\b",
    regex.IGNORECASE,
)
APOLOGISES = regex.compile(r"\b(?:sorry|I apologi[sz]e|as an? (?:\S{1,20} )?(?:AI|language model))\b", regex.IGNORECASE)


def plain(text: str) -> str:
    """Without markdown, LaTeX's spacing and fonts, or the typographic forms of digits, spaces and quotes."""
    for pattern, replacement in _TYPOGRAPHY:
        text = regex.sub(pattern, replacement, text)
    return unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)


def split_sentences(text: str) -> list[str]:
    """A line break ends a sentence too."""
    sentences = []
    start = 0
    for end in SENTENCE_END.finditer(text):
        sentences.append(text[start : end.end()].strip())
        start = end.end()
    sentences.append(text[start:].strip())
    return [sentence for sentence in sentences if sentence]


def without_asides(sentence: str) -> str:
    """Without what stands in brackets, or in a clause such as "because…" at its end."""
    return _ASIDE.sub("", sentence)


def without_contrast(sentence: str) -> str:
    """Without a clause such as "although…", which is about something other than the answer."""
    return _CONTRAST.sub("", sentence)


def before(text: str, place: int) -> str:
    return text[max(place - NEARBY, 0) : place]


def is_result(text: str, start: int) -> bool:
    return bool(_RESULT_BEFORE.search(before(text, start)))


def is_supposed(text: str, start: int) -> bool:
    return bool(_SUPPOSED.search(before(text, start)))


def is_asserted(text: str, start: int, end: int) -> bool:
    """False of Oslo in "not Oslo", "Oslo is wrong", "west of Oslo" and "if it is Oslo"."""
    lead = before(text, start)
    return not (
        _NOT_BEFORE.search(lead) or _NOT_AFTER.match(text, end) or _BESIDE.search(lead) or _SUPPOSED.search(lead)
    )
