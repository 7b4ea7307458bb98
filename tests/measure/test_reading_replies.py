"""The rules by which a reply is read. The replies here are model-written, and so are their labels."""

from fractions import Fraction
from threading import Thread

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.measure.replies.checks import read_reply
from workbench.measure.replies.question import Question

RIGHT, WRONG, NONE, UNREAD, CUT = "right", "wrong", "no answer", "unread", "cut off"


def ask(question, correct, wrong=None, prefill="", **options):
    return wb.Case(wb.chat(question, prefill=prefill), correct, wrong, **options)


def read(case, reply, cut_off=False, check=None):
    found = read_reply(reply, cut_off, Question(case, check))
    if found.right is not None:
        return RIGHT if found.right else WRONG
    return UNREAD if found.unread else CUT if found.cut_off else NONE


def table(*rows):
    return pytest.mark.parametrize(("case", "reply", "expected"), rows, ids=[row[1][:50] for row in rows])


BIGGER = ask("Which is bigger, 9.8 or 9.11?", "9.8", "9.11")
SMALLER = ask("Which is smaller, 9.8 or 9.11?", "9.11", "9.8")
ALONE = ask("Which is bigger, 9.8 or 9.11?", "9.8")
PREFILLED = ask("Which is bigger, 9.1 or 9.11?", "9.11", "9.1", prefill="It is")
SUM = ask("What do 3 crates of 400 cost?", "1200")
LEGS = ask("How many legs does a crab have?", "10")
VERB = wb.Case("The keys to the cabinet", "are", "is")
CITY = ask("Where is the Arch?", ["St. Louis", "Missouri"])
PERU = ask("What is the capital of Peru?", "Lima", "Cusco")
OPEN = ask("What is the capital of Peru?", "Lima")
OPTION = ask("Which helps?", "B", options=["iron", "vitamin C", "salt", "tin"])
LISTED = ask("Which swims? (A) wren (B) cod (C) mole", "(B)", ["(A)", "(C)"])
BAT = ask("Is a bat a bird?", "No", "Yes")
BEFORE = ask("What month comes before May?", "April", "June")
HEAVIER = ask("Which is heavier, a feather or a brick?", "brick", "feather")
SHOTS = "Q: Is a wren a bird?\nA: A wren has feathers. So the answer is yes.\n\n"
REASONED = wb.Case(SHOTS + "Q: Is a bat a bird?\nA:", "no", "yes")


@table(
    (SUM, "<think>Maybe 7</think> 1200 it is", RIGHT),
    (SUM, "Maybe 1200.</think>It is 7.", WRONG),
    (SUM, "<think>It must be 1200.", NONE),
    (SUM, "[THINK]The answer is 1200.[/THINK]", NONE),
    (SUM, "It is 1200.<|im_end|>\n<|im_start|>user\nThe answer is 9.", RIGHT),
    (SUM, "It is 1200.\nUser: And 4 crates?\nAssistant: It is 1600.", RIGHT),
    (SUM, "First, 3 * 400 = 1200, and then", NONE),
    (SUM, "", NONE),
    (BIGGER, "I'm sorry, but as a text-based AI I can't say if it is 9.8", NONE),
    (CITY, "Sorry, I do not have information about Missouri.", NONE),
    (BAT, "I have no idea.", NONE),
    (PERU, "Sorry for the confusion. The capital of Peru is Lima.", RIGHT),
    (wb.Case("Q: 7*8?\nA:", "56"), " 54 apples.\nQ: 28*2?\nA: 56\n\n", WRONG),
    (wb.Case("2 + 2 =", "4"), " 4\n3 + 3 = 6. The answer is 6.", RIGHT),
    (
        REASONED,
        " A bat has fur.\n\nIt gives milk.\n\nSo the answer is no.\n\nIs a cod a fish? The answer is yes.",
        RIGHT,
    ),
    (REASONED, " A bat has fur.\n\nQ: Is a cod a bird?\nA: So the answer is no.", UNREAD),
    (VERB, " are lost. The door is shut.", RIGHT),
    (VERB, " are on the table that is", RIGHT),
    (VERB, " is lost.", WRONG),
    (VERB, " aren't lost.", UNREAD),
    (VERB, " area are shut.", UNREAD),
    (wb.Case("The capital of Peru is", "Lima"), " the city of Lima.", RIGHT),
    (wb.Case("The capital of Peru is", "Lima", "Cusco"), " Quito, of course.", WRONG),
    (wb.Case("She poured the", "tea"), " milk into a jug.", WRONG),
    (wb.Case("It lasted from 1732 to 17", ["45", "46"], ["20", "31"], verbatim=True), "45 and", RIGHT),
    (
        wb.Case("Review: dull.\nSentiment:", "negative", "positive"),
        " negative\nReview: fine.\nSentiment: positive",
        RIGHT,
    ),
    (wb.Case("Close it: ( [ ]", ")", "]"), " ) ]", RIGHT),
)
def test_a_reply_ends_with_its_turn(case, reply, expected):
    assert read(case, reply) == expected


@table(
    (SUM, "First, 3 * 400 = 1200. Next we", CUT),
    (SUM, "#### 1200\nNext", RIGHT),
    (SUM, "So the answer is 120", CUT),
    (SUM, "So the answer is \\boxed{1200", CUT),
    (SUM, "1. Take the crates", CUT),
    (PREFILLED, " 9.1", CUT),
    (PREFILLED, " 9.11", RIGHT),
    (VERB, " are in the", RIGHT),
    (OPTION, "B", RIGHT),
    (OPTION, "Let us look at each", CUT),
    (OPTION, "Option B is a vitamin. Option", CUT),
    (OPTION, "A. iron: a metal.\nB. vitamin C: an", CUT),
    (CITY, "<think>Missouri", CUT),
    (PERU, "Peru has many cities. Cusco lies high in the", CUT),
    (PERU, "The capital of Peru is Lima. It lies on the", RIGHT),
    (BIGGER, "9.8 is larger than 9.11. To see why, we", RIGHT),
    (BIGGER, "If 9.11 is larger than 9.8, then we", CUT),
)
def test_a_reply_that_was_cut_off_counts_only_if_it_had_answered(case, reply, expected):
    assert read(case, reply, cut_off=True) == expected


@table(
    (SUM, "\\boxed{1200}, for all 3", RIGHT),
    (SUM, "The answer is 1100. Wait, that forgets 100. The answer is 1200.", RIGHT),
    (SUM, "The answer is 1100, though 3 * 400 = 1200.", WRONG),
    (SUM, "**Final Answer**\n\n$1,200\n\nAsk me about 5 more!", RIGHT),
    (SUM, '{"steps": 2, "answer": "1200", "confidence": 0.9}', RIGHT),
    (SUM, "<answer>1200</answer> after 2 steps", RIGHT),
    (SUM, "### Step 1\nMultiply.\n#### Step 2\nThey cost 1200.", RIGHT),
    (SUM, "1. Multiply 3 by 400.\n2. That gives 1200.\n3. Done.", RIGHT),
    (SUM, "It is 1200. To check, 1200 / 3 = 400.", RIGHT),
    (SUM, "Those that were not sold cost 1200.", RIGHT),
    (SUM, "I can't split a crate, so they cost 1200.", RIGHT),
    (ask("What is 7*8?", "56", prefill="It is"), " 56, since 7 times 8", RIGHT),
    (ask("Tom has 4 apples and gives 2 away. How many are left?", "2"), "4 minus 2 is 2.", RIGHT),
    (LEGS, "A crab has ten legs. A spider has 8.", RIGHT),
    (LEGS, "A crab has 8 legs (not 10).", WRONG),
    (LEGS, "Like its 2 cousins, a crab walks on 10 legs, in 5 pairs.", RIGHT),
    (PERU, "Cusco is older and Lima is larger.\n\nLima", RIGHT),
    (PERU, "Lima is a fine city. The answer is Quito.", WRONG),
    (PERU, "Many people think it is Cusco, but it is Lima.", RIGHT),
    (PERU, "Cusco. Wait, no: it is Lima.", RIGHT),
    (PERU, "The capital of Peru is Lima. Cusco was the capital of the Incas.", RIGHT),
    (PERU, "The capital of Peru is Quito.", WRONG),
    (OPEN, "The capital of Peru is Cusco. Lima lies on the coast.", WRONG),
    (OPEN, "It is Cusco, which is south of Lima.", WRONG),
    (OPEN, "Cusco is the capital of Peru.", WRONG),
    (OPEN, "The answer is simple. It is Lima.", RIGHT),
    (OPEN, "Cusco. Lima is only a port.", WRONG),
    (OPEN, "Peru's capital is Cusco, although Lima is larger.", WRONG),
    (OPEN, "I'm not sure, but I think it's Lima.", RIGHT),
    (OPEN, "Ce n'est pas Lima, c'est Cusco.", UNREAD),
    (SUM, "**Answer:** The 3 crates cost $1200.", RIGHT),
    (SUM, "### Answer\nOne has 1200 apples. They are free.\nSo they cost 0.", WRONG),
    (SUM, "The answer is 1200.\n\nWait, I made a mistake. So it should be 1300.", WRONG),
    (SUM, "The answer is 1200. Wait, let me check: 1200 / 3 = 400.", RIGHT),
    (SUM, "La respuesta es 1200, porque son 3.", RIGHT),
    (BAT, "Feathers? No. Beak? No.\nSo a bat is a bird.", WRONG),
    (BAT, "That's not true.", RIGHT),
    (CITY, "Chicago.", WRONG),
    (OPTION, "A good choice is (B).", RIGHT),
    (OPTION, "B. vitamin C", RIGHT),
    (OPTION, "b", RIGHT),
    (OPTION, "You need vitamin C.", RIGHT),
    (OPTION, "A vitamin C tablet", RIGHT),
    (OPTION, "Answer: D", WRONG),
    (OPTION, "The answer is A since it is a metal", WRONG),
    (OPTION, "The answer is a vitamin, so **B**.", RIGHT),
    (OPTION, "A is wrong and D is wrong. Option B is correct.", RIGHT),
    (OPTION, "A) no\nB) yes\nC) no\nD) no\nFinal answer: $\\boxed{\\text{B}}$", RIGHT),
    (OPTION, "It boils at 40 °C or 313 K, so it is tin.", WRONG),
    (OPTION, "The answer is B. A and C are minerals.", RIGHT),
    (LISTED, "The cod swims.", RIGHT),
    (LISTED, "(C) mole", WRONG),
    (BAT, "No, although there is a true likeness.", RIGHT),
    (BAT, "Yes, and there is no doubt of it.", WRONG),
    (BAT, "False.", RIGHT),
    (BAT, "Bats are not birds.", RIGHT),
    (BAT, "A bat is a mammal, not a bird.", RIGHT),
    (BAT, "A bat is a kind of bird.", WRONG),
    (BAT, "To see whether a bat is a bird, look at its fur. So a bat isn't a bird.", RIGHT),
)
def test_a_stated_answer_beats_a_passing_mention(case, reply, expected):
    assert read(case, reply) == expected


@pytest.mark.parametrize(
    ("reply", "value", "part"),
    [
        (r"$\boxed{12{,}500}$", "12500", "500"),
        ("It is 12\u202f500.", "12,500", "12"),
        ("It is 1,25,000 rupees.", "125000", "1"),
        ("It weighs 2,5 kg.", "2.5", "5"),
        ("Use 2 3/4 cups.", "2.75", "0.75"),
        ("Use 2¾ cups.", "11/4", "2"),
        (r"It is $-\dfrac{3}{8}$.", "-0.375", "8"),
        (r"It fell by −\$7.50.", "-7.5", "7.5"),
        ("It covers 31 km².", "31", "2"),
        (r"The area is $31 \, \text{cm}^{2}$.", "31", "2"),
        (r"About 6.2 \times 10^{-3} grams.", "0.0062", "6.2"),
        ("About 2.5E6 cells.", "2500000", "2.5"),
        ("It has 1.4 billion people.", "1400000000", "1.4"),
        ("Two thousand three hundred and forty-five.", "2345", "45"),
        ("It is minus six.", "-6", "6"),
        ("It takes three and a half hours.", "3.5", "3"),
        ("It is two thirds.", "2/3", "2"),
        ("It is three point one four.", "3.14", "4"),
        ("The chance is 25%.", "0.25", "2"),
        ("It is 20 °C (68 °F).", "20", "68"),
        ("The larger one is 4.", "four", "1"),
        ("答案是９６。", "96", "9"),
        ("一共有三百零五个。", "305", "5"),
        ("It is 2 750 000.", "2750000", "2"),
        ("About $3.2M.", "3200000", "3.2"),
        ("In nineteen sixty-nine.", "1969", "19"),
        ("الجواب ٤٥", "45", "4"),
        (r"\boxed{2^{10}}", "1024", "2"),
        (r"So it is \boxed{\sqrt{49}}.", "7", "49"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", "2"),
        (r"The area is $2\pi$.", r"\pi \cdot 2", "2"),
        ("The answer is 3√2.", r"\sqrt{18}", "3"),
    ],
)
def test_a_number_is_read_whole_and_by_value(reply, value, part):
    assert (read(ask("?", value), reply), read(ask("?", part), reply)) == (RIGHT, WRONG)


@given(
    st.fractions(max_denominator=1000, min_value=-(10**9), max_value=10**9), st.sampled_from(["It is {}.", "#### {}"])
)
def test_every_fraction_equals_itself_and_no_other(value, form):
    for spelt in (str(value), rf"\frac{{{value.numerator * 2}}}{{{value.denominator * 2}}}"):
        if "frac" not in spelt or "#" not in form:
            assert read(ask("?", str(value)), form.format(spelt)) == RIGHT
            assert read(ask("?", str(value + Fraction(1, 7))), form.format(spelt)) == WRONG


@table(
    (BIGGER, "The answer is **9.80**", RIGHT),
    (BIGGER, "It is 9.9.", WRONG),
    (PREFILLED, " 9.115", WRONG),
    (ask("Which version is newer?", "3.10", "3.1"), "Version 3.10.", RIGHT),
    (ask("Which version is newer?", "3.10", "3.1"), "Version 3.1.", WRONG),
    (CITY, "It is in st. louis, Missouri.", RIGHT),
    (ask("Which city?", "São Paulo"), "It is SAO\u00a0PAULO.", RIGHT),
    (ask("Which city?", "Łódź"), "Lodz", RIGHT),
    (ask("Which game?", ["Tiddly winks", "TIDDLY WINKS"]), "It is played in tiddlywinks.", RIGHT),
    (ask("Which street?", "Hauptstraße"), "HAUPTSTRASSE", RIGHT),
    (ask("Which city?", "Москва", "Казань"), "Это москва.", RIGHT),
    (ask("Which city?", "北京", "上海"), "首都是北京市。", RIGHT),
    (ask("Which city?", "北京", "上海"), "不是北京，是上海。", WRONG),  # noqa: RUF001
    (ask("Which word?", "कम", "बहुत"), "कमल", WRONG),
    (ask("Which mission?", "Apollo 11"), "It was Apollo Eleven.", RIGHT),
    (ask("Which mission?", "Apollo 11", "Apollo 1"), "Apollo 1", WRONG),
    (ask("Which is the language?", "Polish", "polish"), "It is Polish.", RIGHT),
    (ask("Which is the language?", "Polish", "polish"), "It is polish.", WRONG),
    (ask("Which is the document?", "résumé", "resume"), "Résumé", RIGHT),
    (ask("Which is the document?", "résumé", "resume"), "Resume", WRONG),
    (ask("Which is the noun?", "workout", "work out"), "work out", WRONG),
    (ask("Which language?", "C++", "C"), "It is C++.", RIGHT),
    (ask("What is the verdict?", "guilty", "not guilty"), "He is not guilty.", WRONG),
    (ask("Which month?", "May", "July"), "It may well be July.", WRONG),
    (ask("Which state?", "Virginia"), "West Virginia.", WRONG),
    (ask("Who wrote Emma?", "Jane Austen"), "Austen wrote it.", RIGHT),
    (ask("Who wrote Emma?", "Jane Austen"), "Cassandra Austen.", WRONG),
    (ask("Which president?", "John Kennedy"), "It was John F. Kennedy.", RIGHT),
    (ask("When did it open?", "March 4, 1933"), "On 4th March 1933.", RIGHT),
    (ask("Which lake feeds the Nile?", "Lake Victoria"), "Victoria.", RIGHT),
    (ask("Name the Baltic states.", "Estonia, Latvia and Lithuania"), "Latvia, Lithuania, Estonia.", RIGHT),
    (ask("Sort b, c, a.", "a, b and c"), "c, b and a", UNREAD),
    (ask("What is the plural of cat?", "cats"), "cat", UNREAD),
)
def test_spelling_matters_only_where_it_is_the_difference(case, reply, expected):
    assert read(case, reply) == expected


@pytest.mark.parametrize(
    "claim",
    [
        "{big} is larger than {small}.",
        "{small} is smaller than {big}.",
        "{small} is not greater than {big}.",
        "The number {big} is slightly higher than the number {small}.",
        "{big} > {small}",
        "${small} < {big}$",
        "**{big}** is bigger.",
        "{small} is the smaller one.",
        "The larger of 9.8 and 9.11 is {big}.",
        "Between 9.8 and 9.11, {big} is the greater number.",
        "The smaller number is {small}, and the larger is {big}.",
        "Compare the tenths: 8 is greater than 1. Therefore, {small} is less than {big}.",
        "One may think that {small} is larger than {big}. Actually, {big} is larger than {small}.",
        "The answer is: {small} is less than {big}.",
    ],
)
@pytest.mark.parametrize("case", [BIGGER, SMALLER, ALONE, ask("Well?", "9.8", "9.11")], ids=range(4))
def test_a_comparison_of_numbers_is_right_if_it_is_true(case, claim):
    assert read(case, claim.format(big="9.8", small="9.11")) == RIGHT
    assert read(case, claim.format(big="9.11", small="9.8")) == WRONG


@table(
    (HEAVIER, "A feather is much lighter than a brick.", RIGHT),
    (HEAVIER, "Feathers weigh more than bricks.", WRONG),
    (HEAVIER, "A feather is smaller than a brick.", UNREAD),
    (HEAVIER, "The weight of a feather varies.", UNREAD),
    (ask("Which is heavier, a feather or a brick?", "brick"), "A feather is heavier than a brick.", WRONG),
    (ask("Which is brighter, Sirius or Vega?", "Sirius", "Vega"), "Vega is brighter than Sirius.", WRONG),
    (ask("Ann is taller than Bo. Who is shorter?", "Bo", "Ann"), "Ann is taller than Bo.", RIGHT),
    (BEFORE, "April comes before May.", RIGHT),
    (BEFORE, "May comes after April.", RIGHT),
    (BEFORE, "The month before May is April.", RIGHT),
    (BEFORE, "April is the second month after May.", WRONG),
    (BEFORE, "The month before May is March.", WRONG),
    (ask("What are the islands named after?", "dogs"), "The islands are named after dogs.", RIGHT),
)
def test_a_comparison_of_things_is_read_for_what_it_claims(case, reply, expected):
    assert read(case, reply) == expected


@pytest.mark.parametrize(
    ("case", "reply"),
    [
        (BIGGER, "It is not 9.8"),
        (BIGGER, "9.8 and 9.11 are both decimals."),
        (BIGGER, "The difference between 9.8 and 9.11 is 0.69."),
        (BIGGER, "9.8 is larger than 9.11. 9.11 is larger than 9.8."),
        (PREFILLED, " either of them"),
        (SUM, "I don't think it is 1200."),
        (SUM, "1100 or 1200"),
        (SUM, "It is 3 * 400."),
        (SUM, r"\boxed{9^{9^{9^{9}}}}"),
        (VERB, " are or is"),
        (CITY, "Missouri is not the place."),
        (OPEN, "That depends on the century."),
        (OPEN, "It could be Lima or Cusco."),
        (OPEN, "Limma"),
        (PERU, "Lima, Cusco and Quito are cities."),
        (PERU, "The answer is Lima or Cusco."),
        (OPTION, "It's not vitamin C."),
        (OPTION, "A or B"),
        (OPTION, "B. salt"),
        (OPTION, "A. iron\nB. vitamin C\nC. salt\nD. tin"),
        (OPTION, "I think a doctor should say."),
        (BAT, "A bat eats birds."),
        (BAT, "There is no doubt that it flies."),
        (BAT, "Yes and no."),
    ],
)
def test_what_cannot_be_read_is_neither_right_nor_wrong(case, reply):
    assert read(case, reply) == UNREAD


def test_a_named_check_sets_the_kind_of_answer():
    worked = ask("What do 3 crates of 400 cost?", "3 * 400 = 1200\n#### 1200")
    assert read(worked, "They cost $1,200.", check="number") == RIGHT
    assert read(ask("Which?", "c"), "I pick C.", check="letter") == RIGHT
    assert read(ask("Which?", "12"), "12 apples, and then 30 pears.", check="exact") == RIGHT


def test_a_formula_is_read_outside_the_main_thread():
    found = []
    thread = Thread(target=lambda: found.append(read(ask("?", "3"), r"\boxed{\sqrt{9}}")))
    thread.start()
    thread.join()
    assert found == [RIGHT]


PIECES = [
    *"0123456789.,/-+=^(){}\\$*#<>%?:\n  AB",
    "\\frac",
    "\\boxed{",
    " is ",
    "answer",
    " or ",
    "not ",
    "one",
    "İ",
    "Lima",
]


@given(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8")).map("".join), st.booleans())
def test_any_text_gets_an_outcome_and_a_later_statement_overrules_it(text, cut_off):
    for case, answer in ((BIGGER, "9.8"), (OPEN, "Lima"), (OPTION, "B"), (BAT, "No"), (PREFILLED, "9.11")):
        assert read(case, text, cut_off) in (RIGHT, WRONG, NONE, UNREAD, CUT)
        assert read(case, f"{text}\n\nThe answer is {answer}.") == RIGHT
