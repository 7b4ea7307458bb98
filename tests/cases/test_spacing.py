import sys
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import workbench as wb
from workbench.cases.spacing import spaced


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("The cat", "is", "The cat is"),
        ("The cat", " is", "The cat is"),
        ("The cat ", "is", "The cat is"),
        ("The cat ", " is", "The cat is"),
        ("Answer:\n", "Yes", "Answer:\nYes"),
        ("It costs $", "5", "It costs $5"),
        ("It is 9.", "11", "It is 9.11"),
        ("2 - 7 =", "-5", "2 - 7 = -5"),
        ('He said "', "no", 'He said "no'),
        ('He said "no"', "and", 'He said "no" and'),
        ("The dogs'", "owner", "The dogs' owner"),
        ("a well-", "known", "a well-known"),
        ("Half is", ".5", "Half is .5"),
        ("Call `foo`", "now", "Call `foo` now"),
        ("I like C#", "and", "I like C# and"),
        ("It is", "'cat'", "It is 'cat'"),
        ("Pass", "--help", "Pass --help"),
        ("The end", ".", "The end."),
        ("The cat", "'s", "The cat's"),
        ("首都は", "東京", "首都は東京"),
        ("Cena to 5 zł, czyli €", "1", "Cena to 5 zł, czyli €1"),
        ("It costs US$", "5", "It costs US$5"),
        ("It costs ₹", "80", "It costs ₹80"),
        ("It costs 5 €", "each", "It costs 5 € each"),
        ("It costs 5€", "each", "It costs 5€ each"),
        ("彼女は『", "雪国", "彼女は『雪国"),
        ("生于2001", "年", "生于2001年"),
        ("我用Python", "编程", "我用Python编程"),
        ("The word for water is", "水", "The word for water is 水"),
        ("2001", "년", "2001년"),
        ("ພາສາ", "ລາວ", "ພາສາລາວ"),
        ("Sie sagte „", "ja", "Sie sagte „ja"),
        ("Sie sagte „ja“", "und", "Sie sagte „ja“ und"),
        ("Sie sagte „ja", "“", "Sie sagte „ja“"),
        ("She said “", "yes", "She said “yes"),
        ("She said “yes”", "and", "She said “yes” and"),
        ("She said 'yes.'", "Then", "She said 'yes.' Then"),
        ('She said "yes', '"', 'She said "yes"'),
        ("Hon sa ”", "ja", "Hon sa ”ja"),
        ("Il a dit «oui»", "et", "Il a dit «oui» et"),
        ("Il boit de l'", "eau", "Il boit de l'eau"),
        ("Dijo: ¿", "Qué", "Dijo: ¿Qué"),
        ("Dijo", "¿Qué", "Dijo ¿Qué"),
        ("ما هذا", "؟", "ما هذا؟"),
        ("यह घर है", "।", "यह घर है।"),
        ("cafe", "́", "café"),
        ("From 1990–", "1995", "From 1990–1995"),
        ("A pause —", "then", "A pause — then"),
        ("x = −", "5", "x = −5"),
        ("The set ⟨", "a", "The set ⟨a"),
    ],
)
def test_an_answer_gets_the_space_that_a_writer_would_give_it(prompt, answer, text):
    assert prompt + spaced(prompt, answer) == text


def of_category(kind):
    return [chr(code) for code in range(sys.maxunicode // 8) if unicodedata.category(chr(code)) == kind]


def test_every_bracket_and_currency_sign_clings():
    assert all(spaced(f"It is {sign}", "5") == "5" for sign in of_category("Ps") + of_category("Sc"))
    assert all(spaced("It is five", sign) == sign for sign in of_category("Pe"))


@given(st.text(min_size=1, max_size=6), st.text(min_size=1, max_size=6))
def test_joining_changes_nothing_but_one_space_and_is_done_once(prompt, answer):
    assume(not (prompt[-1].isdecimal() and answer[0].isdecimal()))
    joined = spaced(prompt, answer)
    assert joined in (answer, " " + answer, answer.removeprefix(" "))
    assert not joined or spaced(prompt, joined) == joined


WORDS = st.text(st.sampled_from("abcÉñжλאक"), min_size=1, max_size=5)


@given(st.lists(WORDS, min_size=2, max_size=4), st.sampled_from(["", " "]), st.sampled_from(["", " "]))
def test_words_get_one_space_wherever_it_was_written(words, after_prompt, before_answer):
    prompt = " ".join(words[:-1]) + after_prompt
    assert prompt + spaced(prompt, before_answer + words[-1]) == " ".join(words)


def test_a_digit_after_a_digit_is_refused_unless_it_is_clear(llama):
    assert "'<s>From 19', then '14' or '39'" in repr(wb.score(llama, wb.Case("From 19", "14", "39", verbatim=True)))
    wb.score(llama, wb.Case("Count 1 2", " 3", " 4"))
    with pytest.raises(wb.WorkbenchError, match="one number or two"):
        wb.score(llama, [("From 19", "14", "39")])
