"""From one record to a case: first its fields are read from their columns, and then the case is built from them."""

from collections.abc import Mapping
from typing import Any

from workbench.cases.case import Case, Prompt, chat, check_prompt
from workbench.cases.columns import MISSING, Column, Row, is_blank, join_lines, names_in
from workbench.cases.headers import column_key
from workbench.cases.json_records import JsonInt
from workbench.support.errors import WorkbenchError, did_you_mean

FIELDS = ("prompt", "correct", "wrong", "options", "group", "counterfactual", "related", "prefill", "verbatim")
_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def read_fields(record: Any, columns: Mapping[str, Column], where: str) -> dict[str, Any]:
    """A field that the record lacks is left out. So is the prompt of a pair of sentences."""
    if isinstance(record, Case):
        return _without_empty_prompt(vars(record))
    if isinstance(record, tuple | list):
        if any(isinstance(column, int) for column in columns.values()):
            record = dict(enumerate(record))
        elif len(record) in (2, 3):
            return _without_empty_prompt(dict(zip(FIELDS, record, strict=False)))
    if isinstance(record, Mapping):
        record = Row(where, record.items())
    if not isinstance(record, Row):
        raise WorkbenchError(f"{where} must have a prompt, a correct and a wrong answer, but is {record!r:.80}.")
    fields = _row_fields(record, columns)
    if not callable(columns["prompt"]):
        return fields
    # An empty cell is a mistake, but a function may give no prompt on purpose.
    if fields["prompt"] is None:
        fields["prompt"] = ""
    return _without_empty_prompt(fields)


def _without_empty_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(fields["prompt"], str) and not fields["prompt"]:
        return {field: value for field, value in fields.items() if field != "prompt"}
    return fields


def _row_fields(row: Row, columns: Mapping[str, Column]) -> dict[str, Any]:
    fields = {field: row.take(column) for field, column in columns.items() if not is_blank(column)}
    for field in FIELDS:
        # Beside wrong answers, a column that happens to be called "options" is not ours.
        if field in columns or (field == "options" and "wrong" in fields):
            continue
        cell = row.find(field)
        if cell is not MISSING:
            fields[field] = cell
    if not any(field in fields or field in columns for field in ("wrong", "options")):
        _check_not_misspelt(row, columns)

    from_several = {field for field, column in columns.items() if isinstance(column, list | tuple)}
    if "prompt" in from_several:
        fields["prompt"] = join_lines(fields["prompt"])
    for field in from_several & {"correct", "wrong"}:  # a row may have fewer answers than there are columns
        fields[field] = [cell for cell in fields[field] if not is_blank(cell)]
    if "options" in from_several:  # a gap among them stays, since closing it would change the later letters
        while fields["options"] and is_blank(fields["options"][-1]):
            fields["options"].pop()
    fields["values"] = {name: cell for name, cell in row.cells if column_key(name) not in FIELDS} or None
    return fields


def _check_not_misspelt(row: Row, columns: Mapping[str, Column]) -> None:
    """Without this, cases whose wrong answers stand under "wrnog" would be read as having none."""
    taken = names_in(columns.values())
    for name in row.names:
        if str(name) in taken:
            continue
        key = column_key(name)
        if key.startswith(("wrong", "incorrect")) or did_you_mean(key, ["wrong"], 0.8):
            raise WorkbenchError(
                f"{row.where}: there is a column {name!r}, but none named 'wrong'. Pass columns={{'wrong': {name!r}}} "
                "to use it, or columns={'wrong': None} for cases with a right answer alone."
            )


def build_case(fields: dict[str, Any], as_chat: bool, prefill: str, where: str) -> Case:
    """A record's own prefill wins over the one for all cases."""
    prefill = fields.get("prefill") or prefill
    verbatim = _read_verbatim(fields.get("verbatim"))
    prompt: Prompt = ""
    if "prompt" in fields:
        prompt = _build_prompt("" if fields["prompt"] is None else fields["prompt"], "prompt", as_chat, prefill)
    elif as_chat or prefill:
        raise WorkbenchError("Whole sentences have no prompt to put in a chat. Leave chat and prefill out.")
    counterfactual = None
    if fields.get("counterfactual"):
        counterfactual = _build_prompt(fields["counterfactual"], "counterfactual", as_chat, prefill)
    return Case(
        prompt,
        _read_correct(fields.get("correct"), fields.get("options")),
        fields.get("wrong"),
        group=_read_label(fields.get("group")),
        counterfactual=counterfactual,
        related=_read_label(fields.get("related")),
        verbatim=verbatim,
        options=fields.get("options"),
        values=fields.get("values"),
        source=fields.get("source") or where,
    )


def _build_prompt(value: Any, name: str, as_chat: bool, prefill: str) -> Prompt:
    prompt = check_prompt(value, name)
    if isinstance(prompt, str):
        return chat(prompt, prefill=prefill) if as_chat or prefill else prompt
    if prefill and prompt[-1]["role"] != "assistant":
        return [*prompt, {"role": "assistant", "content": prefill}]
    return prompt


def _read_correct(correct: Any, options: Any) -> Any:
    """In JSON as in Python, an int is an option's number. Among options that are ints too, it may be either."""
    is_number = isinstance(correct, JsonInt) and isinstance(options, list) and 0 <= int(correct) < len(options)
    if is_number and not any(isinstance(option, JsonInt) for option in options):
        return int(correct)
    return correct


def _read_label(cell: Any) -> str | None:
    if cell is None:
        return None
    return str(cell).strip() or None


def _read_verbatim(cell: Any) -> bool:
    flag = (_read_label(cell) or "false").lower()
    if flag not in _FLAGS:
        raise WorkbenchError(f"verbatim must be true or false, not {flag!r}.")
    return _FLAGS[flag]
