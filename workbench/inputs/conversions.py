"""Answers that a spreadsheet changed before it saved them as CSV.

It changes a cell that is only a number, but not the same number within the prompt, which gives the change away.
"""

import re

from workbench.inputs.cases import Case, prompt_text
from workbench.support.errors import WorkbenchError

_NUMBER = re.compile(r"(?<![\d.])\d+(?:\.\d+)?(?!\.?\d)")
# As spreadsheets write errors in many languages: #NAME?, #DIV/0!, #¡VALOR!, #ИМЯ?, #N/A, Err:510.
_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z][^\sa-z]*[!?]|#N/[AD]|#NV|#Н/Д|Err:\d{3}|#{5,}")  # noqa: RUF001
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DATE = re.compile(rf"\d\d?[-.] ?{_MONTH}|{_MONTH}[- ]\d\d?|\d{{1,4}}([-./])\d\d?\1\d{{1,4}}( 00:00(:00)?)?")


def check_unconverted(case: Case) -> None:
    prompt = prompt_text(case.prompt)
    for cell in () if case.verbatim else (prompt, *case.rights, *case.wrongs, *(case.options or ())):
        if _ERROR.fullmatch(cell.strip()):
            raise WorkbenchError(
                f"{cell!r} is a spreadsheet's error, as when it takes '-ing' for a formula. Format the column as text "
                "and type the value again. If it is meant, set the row's verbatim column to true."
            )
    numbers, answers = _NUMBER.findall(prompt), [answer.strip() for answer in (*case.rights, *case.wrongs)]
    lost = [number for number in dict.fromkeys(numbers) if "." in number and number not in answers]
    for answer in answers if lost and not case.verbatim else ():
        if re.search(rf"(?<![\d.]){re.escape(answer)}(?!\.?\d)", prompt):
            continue
        others = [other for other in answers if other != answer]
        offered = any(other in numbers for other in others)
        rounded = {each for each in lost if any(_as_number(other, each) for other in others)}
        for number in lost:
            # "2.50 + 0.00" may well have the answer 2.5. In a choice between its numbers, a prompt would not.
            choice = offered or len(rounded) > (number in rounded)
            kind = "number" if choice and _as_number(answer, number) else "date" if _as_date(answer, number) else None
            if kind:
                raise WorkbenchError(
                    f"The answer {answer!r} looks like the prompt's {number} after a spreadsheet made it a {kind}. "
                    "Format the column as text and type it again. If it is meant, set the row's verbatim column to "
                    "true, and write any space before the answers."
                )


def _as_number(answer: str, number: str) -> bool:
    return number.endswith("0") and answer.replace(",", ".") == number.rstrip("0").rstrip(".")


def _as_date(answer: str, number: str) -> bool:
    if not _DATE.fullmatch(answer.lower()):
        return False
    parts = re.findall(r"\d+|[a-z]+", answer.lower())
    found = {_MONTHS.index(part) + 1 if part in _MONTHS else int(part) for part in parts}
    return set(map(int, number.split("."))) <= found
