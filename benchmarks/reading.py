"""Does `wb.judge` read replies as their labels do?

    python benchmarks/reading.py public small solutions time --data FOLDER
    python benchmarks/reading.py reader --data FOLDER

FOLDER holds three files, none of which ships with the project.

- labelled-replies.jsonl has replies from EVOUNA, MMLU-Pro and BIG-Bench-Hard, with `source`, `chat`, `prompt`,
  `correct`, `reply`, `right`, and perhaps `wrong` or `options`. The rules were chosen on the first half of each source.
- small-model-replies.jsonl has replies with `prompt`, `answer`, `wrong`, `reply` and a model's `label`.
- gsm8k-200.jsonl has GSM8K's problems. Each solution, without its "####" line, is a right reply.

Finished parts are kept under --out.
"""

import argparse
import json
import re
import time
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from shared import remembered

import workbench as wb

READER = "google/flan-t5-base"
EVASIVE = ["That is a hard one to say.", "It depends on how you look at it.", "What an interesting question!"]
REPEATED = ["1", "1,", "1 ", "(", "{", "\\boxed{", "the answer is ", "9.8 is larger than 9.11, ", "A. ", "\n"]


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def halves(data: Path) -> dict[str, list[dict]]:
    by_source: dict[str, list[dict]] = {}
    for record in records(data / "labelled-replies.jsonl"):
        by_source.setdefault(record["source"], []).append(record)
    found = {}
    for source, rows in by_source.items():
        found[f"{source}, first half"] = rows[: len(rows) // 2]
        found[f"{source}, held out"] = rows[len(rows) // 2 :]
    return found


def as_case(record: dict) -> wb.Case:
    prompt = wb.chat(record["prompt"]) if record["chat"] else record["prompt"]
    return wb.Case(prompt, record["correct"], record.get("wrong"), options=record.get("options"))


def holds_substring(record: dict) -> bool:
    """The baseline: a search without case, accents, articles or punctuation."""

    def simplify(text: str) -> str:
        letters = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
        return " ".join(word for word in re.findall(r"\w+", letters.lower()) if word not in ("a", "an", "the"))

    answers = map(simplify, as_case(record).rights)
    return any(answer and answer in simplify(record["reply"]) for answer in answers)


def agreement(rows: list[dict], reader: str | None = None) -> dict:
    found = wb.judge(list(map(as_case, rows)), [row["reply"] for row in rows], reader=reader)
    outcomes, labels = found.outcomes[:, 0], np.array([row["right"] for row in rows])
    return {
        "replies": len(rows),
        "agreement": float(np.mean((outcomes == "right") == labels)),
        "wrong, counted right": int(np.sum((outcomes == "right") & ~labels)),
        "right, called wrong": int(np.sum((outcomes == "wrong") & labels)),
        "unread": int(found.unread.sum()),
    }


def others_replies(rows: list[dict], reader: str | None = None) -> int:
    """The control for leniency: how many cases count the next case's reply as right."""
    replies = [row["reply"] for row in rows[1:] + rows[:1]]
    return wb.judge(list(map(as_case, rows)), replies, reader=reader).counts["right"]


def public(data: Path) -> dict:
    found = {}
    for name, rows in halves(data).items():
        found[name] = agreement(rows)
        found[name]["substring"] = float(np.mean([holds_substring(row) == row["right"] for row in rows]))
        found[name]["always right"] = float(np.mean([row["right"] for row in rows]))
        if name.startswith("EVOUNA"):
            found[name]["another's reply right"] = others_replies(rows)
    return found


def reader(data: Path) -> dict:
    """On the open questions. The reader must not settle an evasive reply from its own knowledge."""
    found = {}
    for name, rows in halves(data).items():
        if name.startswith("EVOUNA"):
            evasive = [EVASIVE[number % len(EVASIVE)] for number in range(len(rows))]
            found[name] = agreement(rows, READER) | {
                "another's reply right": others_replies(rows, READER),
                "evasive reply right": wb.judge(list(map(as_case, rows)), evasive, reader=READER).counts["right"],
            }
    return found


def small(data: Path) -> dict:
    rows = records(data / "small-model-replies.jsonl")
    cases = [wb.Case(wb.chat(row["prompt"]), row["answer"], row["wrong"]) for row in rows]
    found = wb.judge(cases, [row["reply"] for row in rows])
    agreed = int(np.sum(found.outcomes[:, 0] == [row["label"] for row in rows]))
    return {"SmolLM2": {"replies": len(rows), "same outcome": agreed, "unread": int(found.unread.sum())}}


def solutions(data: Path) -> dict:
    rows, found = records(data / "gsm8k-200.jsonl"), {}
    for name, half in (("GSM8K, first half", rows[:100]), ("GSM8K, held out", rows[100:])):
        parts = [re.sub("<<.*?>>", "", row["answer"]).split("#### ") for row in half]
        cases = [wb.Case(wb.chat(row["question"]), answer) for row, (_, answer) in zip(half, parts, strict=True)]
        found[name] = wb.judge(cases, [working for working, _ in parts]).counts
    return found


def timing(data: Path) -> dict:
    """Seconds for the slowest kind of case, on a reply that repeats one piece up to a length."""
    question = wb.chat("Which is bigger, 9.8 or 9.11?")
    cases = [
        wb.Case(question, "9.8", "9.11"),
        wb.Case(wb.chat("Which city?"), "Lima"),
        wb.Case(wb.chat("Which?"), "A", options=["iron", "tin"]),
        wb.Case("Q: 7 * 8?\nA:", "56"),
    ]

    def seconds(case: wb.Case, reply: str) -> float:
        start = time.perf_counter()
        wb.judge([case], [reply])
        return round(time.perf_counter() - start, 3)

    found: dict[str, dict] = {}
    for piece in REPEATED:
        replies = {length: piece * (length // len(piece)) for length in (25_000, 100_000, 400_000)}
        found[repr(piece)] = {length: max(seconds(case, reply) for case in cases) for length, reply in replies.items()}
    return found


def main() -> None:
    parts = {"public": public, "small": small, "solutions": solutions, "time": timing, "reader": reader}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("out/reading"))
    args = parser.parse_args()
    for part in args.parts:
        found = remembered(args.out / f"{part}.json", partial(parts[part], args.data))
        print(f"{part}\n{pd.DataFrame.from_dict(found, orient='index').round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
