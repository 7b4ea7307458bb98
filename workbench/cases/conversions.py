"""Answers that a spreadsheet changed before it saved them as CSV.

It changes a cell that is only a number, but not the same number within the prompt, which gives the change away.
"""

import re

from workbench.cases.case import Case, prompt_text
from workbench.support.errors import WorkbenchError

_NUMBER = re.compile(r"(?<![\d.])\d+(?:\.\d+)?(?!\.?\d)")
# As spreadsheets write errors in many languages: #NAME?, #DIV/0!, #¡VALOR!, #ИМЯ?, #N/A, Err:510.
_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z][^\sa-z]*[!?]|#N/[AD]|#NV|#Н/Д|Err:\d{3}|#{5,}")  # noqa: RUF001
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DATE = re.compile(rf"\d\d?[-.] ?{_MONTH}|{_MONTH}[- ]\d\d?|\d{{1,4}}([-./])\d\d?\1\d{{1,4}}( 00:00(:00)?)?")


def check_unconverted(case: Case) -> None:
    if case.verbatim:
        return
    prompt = prompt_text(case.prompt)
    for cell in (prompt, *case.rights, *case.wrongs, *(case.options or ())):
        if _ERROR.fullmatch(cell.strip()):
            raise WorkbenchError(
                f"{cell!r} is a spreadsheet's error, as when it takes '-ing' for a formula. Format the column as text "
                "and type the value again. If it is meant, set the row's verbatim column to true."
            )
    _check_decimals(prompt, [answer.strip() for answer in case.rights + case.wrongs])


def _check_decimals(prompt: str, answers: list[str]) -> None:
    """Looks for a decimal of the prompt that is no answer, and an answer that a spreadsheet would have made of it."""
    numbers = _NUMBER.findall(prompt)
    lost = [number for number in dict.fromkeys(numbers) if "." in number and number not in answers]
    if not lost:
        return
    for answer in answers:
        if re.search(rf"(?<![\d.]){re.escape(answer)}(?!\.?\d)", prompt):
            continue
        # "2.50 + 0.00" may well have the answer 2.5. A choice between the prompt's numbers would not, and the other
        # answers show a choice: one of them is a number of the prompt, as it stands or without its last zeros.
        others = [other for other in answers if other != answer]
        offered = any(other in numbers for other in others)
        shortened = {number for number in lost if any(_as_number(other, number) for other in others)}
        for number in lost:
            if _as_number(answer, number) and (offered or shortened - {number}):
                raise _converted(answer, number, "number")
            if _as_date(answer, number):
                raise _converted(answer, number, "date")


def _converted(answer: str, number: str, kind: str) -> WorkbenchError:
    return WorkbenchError(
        f"The answer {answer!r} looks like the prompt's {number} after a spreadsheet made it a {kind}. "
        "Format the column as text and type it again. If it is meant, set the row's verbatim column to "
        "true, and write any space before the answers."
    )


def _as_number(answer: str, number: str) -> bool:
    """Whether the answer is the number without its last zeros, as 9.1 and 9,1 are of 9.10."""
    return number.endswith("0") and answer.replace(",", ".") == number.rstrip("0").rstrip(".")


def _as_date(answer: str, number: str) -> bool:
    """Whether the answer is a date that holds both parts of the number, as 09-Nov does of 9.11."""
    if not _DATE.fullmatch(answer.lower()):
        return False
    date_parts = set()
    for part in re.findall(r"\d+|[a-z]+", answer.lower()):
        date_parts.add(_MONTHS.index(part) + 1 if part in _MONTHS else int(part))
    return all(int(part) in date_parts for part in number.split("."))
