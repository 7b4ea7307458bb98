"""Does fine-tuning learn exactly the assistant's part under real chat templates?

    python benchmarks/templates.py qwen3.jinja llama3_1.jinja gemma3.jinja ...

No template ships with the project. TRL keeps many, in trl/chat_templates. Each is put on a tiny model, whose tokenizer
gets the template's special tokens, and renders six conversations. A conversation passes if

- the text is that of transformers' `apply_chat_template`, apart from a stop token that the template leaves out;
- every word of the assistant's that the text holds is learned, and no word of anyone else's;
- each reply ends with a special token.

If NAME_training.jinja lies beside NAME.jinja and renders the same text, its {% generation %} blocks are a second
reference. They must hold the same words, and the same last special token of each reply.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

import pandas as pd
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.utils.chat_template_utils import render_jinja_template

import workbench as wb
from workbench.cases.examples import read_examples
from workbench.training.examples import render_example

SPECIAL = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|</?s>")  # noqa: RUF001
WORD = re.compile(r"(?:learn|skip)[a-z]\b")  # each word says whether it should be learned
PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "skipx"}}, "required": ["place"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "skipy", "parameters": PLACE}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"place": "learnz"}}}


def said(role: str, content: str, **more: object) -> dict:
    return {"role": role, "content": content, **more}


ASK, REPLY, AGAIN = said("user", "skipa"), said("assistant", "learna"), said("user", "skipb")
CONVERSATIONS = {
    "one turn": {"messages": [ASK, REPLY]},
    "two turns": {"messages": [said("system", "skips"), ASK, REPLY, AGAIN, said("assistant", "learnb")]},
    "indented": {"messages": [ASK, said("assistant", "    learna\n    learnb")]},
    "weight 0": {"messages": [ASK, said("assistant", "skipc", weight=0), AGAIN, REPLY]},
    "thought": {"messages": [ASK, said("assistant", "learna", reasoning_content="learnt", thinking="learnt")]},
    "tool": {
        "messages": [
            ASK,
            said("assistant", "", tool_calls=[CALL]),
            said("tool", "skipt", name="weather", tool_call_id=CALL["id"]),
            REPLY,
        ],
        "tools": [TOOL],
    },
}


def undated(path: Path) -> str:
    """Workbench gives templates a fixed date, and transformers today's."""
    return re.sub(r"strftime_now\([^)]*\)", '"today"', path.read_text("utf-8"))


def model_with(template: str) -> wb.Model:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, **ends)
    return wb.load(GPT2LMHeadModel(config).eval(), tokenizer)


def marked_replies(path: Path, record: dict, text: str) -> list[str] | None:
    """What the template's twin marks as generated, if it has one that writes the same text."""
    twin = path.with_name(f"{path.stem}_training.jinja")
    if not twin.exists():
        return None
    options = {"tools": record.get("tools"), "bos_token": "<s>", "eos_token": "</s>"}
    (rendered,), (spans,) = render_jinja_template(
        [record["messages"]], chat_template=undated(twin), return_assistant_tokens_mask=True, **options
    )
    if rendered != text:
        return None
    return [rendered[start:end] for start, end in spans if "skipc" not in rendered[start:end]]  # it knows no weights


def outcome(model: wb.Model, path: Path, record: dict) -> tuple[str, str]:
    """By our own rules, and against the twin."""
    try:
        text, spans = render_example(model, read_examples([record])[0])
    except wb.WorkbenchError as error:
        print(f"{path.stem}: {error}")
        return "refused", "none"
    options = {"tools": record.get("tools"), "tokenize": False}
    try:
        stock = model.tokenizer.apply_chat_template(record["messages"], **options)
    except TypeError:  # it takes a call's arguments as JSON text
        record = json.loads(json.dumps(record).replace('{"place": "learnz"}', json.dumps('{"place": "learnz"}')))
        stock = model.tokenizer.apply_chat_template(record["messages"], **options)
    replies = [text[start:end] for start, end in spans]
    words = WORD.findall(" ".join(replies))
    is_stock = text.startswith(stock) and not SPECIAL.sub("", text[len(stock) :], count=1)
    is_whole = words == [word for word in WORD.findall(text) if word.startswith("learn")]
    stops = [reply[match.start() :] for reply in replies for match in list(SPECIAL.finditer(reply))[-1:]]
    is_ended = len(stops) == len(replies) and all(map(SPECIAL.fullmatch, stops))
    ours = "right" if is_stock and is_whole and is_ended else "WRONG"
    if (marked := marked_replies(path, record, stock)) is None:
        return ours, "none"
    their_stops = [stop for reply in marked for stop in SPECIAL.findall(reply)[-1:]]
    agrees = WORD.findall(" ".join(marked)) == words and their_stops == stops
    if ours != "right" or not agrees:
        print(f"{path.stem}: ours {replies}, the twin's {marked}")
    return ours, "agrees" if agrees else "differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("templates", nargs="+", type=Path)
    rows, totals = {}, Counter()
    for path in parser.parse_args().templates:
        model = model_with(undated(path))
        found = {name: outcome(model, path, record) for name, record in CONVERSATIONS.items()}
        rows[path.stem] = {name: "/".join(pair).removesuffix("/none") for name, pair in found.items()}
        totals.update(each for pair in found.values() for each in pair if each != "none")
    print(pd.DataFrame(rows).T.to_string(), dict(totals), sep="\n")


if __name__ == "__main__":
    main()
