"""What docs/results.md reports on awkward inputs: each one's time and memory, at one size and at ten times that.

    python benchmarks/growth.py

The model is a tiny random Llama, so the figures are those of the library and not of a model's arithmetic.
"""

import json
import re
import tempfile
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import openpyxl
import torch
from meters import metered
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import workbench as wb
from workbench.cases.text import read_text

HEADER = ["prompt", "correct", "wrong"]


def tiny_model() -> wb.Model:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=200_000, **sizes)
    return wb.load(AutoModelForCausalLM.from_config(config).eval(), tokenizer)


def passage(characters: int) -> str:
    whole = " ".join(read_text(wb.topics()))
    return "".join(f"{number} {whole} " for number in range(characters // len(whole) + 1))[:characters]


def workbook(path: Path, formatted_rows: int, last_row: int = 2) -> Path:
    """Formatted empty cells in the last column. openpyxl refuses a large row number, so that is put into the XML."""
    book = openpyxl.Workbook()
    for row in (HEADER, ["The keys", "are", "is"]):
        book.active.append(row)
    for row in range(formatted_rows):
        book.active.cell(row + 3, 16_384).number_format = "0.00"
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet] = re.sub(rb'r="([A-C]?)2"', rb'r="\g<1>%d"' % last_row, parts[sheet])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def jobs(model: wb.Model, folder: Path, scale: int) -> dict:
    text, small = passage(scale * 10**6), wb.decimal_cases(60, chat=False)
    long = [wb.Case(word + " the" * 1200 * scale, "is", "are") for word in ("One", "Two")]
    alike = [wb.Case(" the" * 1200 * scale + word, "is", "are") for word in (" one", " two")]
    (folder / "decimals.csv").write_text(f"{','.join(HEADER)}\n{' '.join(f'{n}.5' for n in range(400 * scale))},a,b")
    keys = [f'"{n}": 0' for n in (*range(2000 * scale), 0)]
    (folder / "keys.json").write_text(f"[{{{','.join(keys)}}}]")

    def refused(path: Path) -> None:
        with suppress(wb.WorkbenchError):
            wb.read_cases(path)

    return {
        f"perplexity on 1,000 tokens of a {scale} MB passage": partial(wb.perplexity, model, text, text_tokens=1000),
        f"diagnose with a {scale} MB passage": partial(
            wb.diagnose, model, small, text=text, max_neurons=1, verbose=False
        ),
        f"two cases of {1200 * scale:,} tokens, together": partial(wb.score, model, long),
        "the same, one at a time": lambda: [wb.score(model, case) for case in long],
        "two such cases that differ only at their end": partial(wb.score, model, alike),
        f"{500 * scale:,} formatted cells in column XFD": partial(
            wb.read_cases, workbook(folder / "a.xlsx", 500 * scale)
        ),
        f"row number {2 * 10**8 * scale:,}": partial(refused, workbook(folder / "b.xlsx", 0, 2 * 10**8 * scale)),
        f"a CSV prompt with {400 * scale:,} decimals": partial(wb.read_cases, folder / "decimals.csv"),
        f"a repeated key among {2000 * scale:,}": partial(refused, folder / "keys.json"),
    }


if __name__ == "__main__":
    model = tiny_model()
    with tempfile.TemporaryDirectory() as name:
        for turn, scale in enumerate((1, 1, 10)):  # the first turn only warms up
            for title, job in jobs(model, Path(name), scale).items():
                cost = metered(job, model.device)[1]
                if turn:
                    print(title, json.dumps({key: round(value, 3) for key, value in cost.items()}), flush=True)
