"""Large inputs cost what they must, counted in work and not in seconds. `benchmarks/growth.py` has the times."""

import openpyxl
import pytest
import tiny
from tiny import close

import workbench as wb
from workbench.cases import conversions
from workbench.measure.margins import MarginTask
from workbench.measure.windows import text_windows
from workbench.model import tokens
from workbench.running import packing, runner
from workbench.studies.repair.guard import split_text

BOOK = " ".join(f"{number} {text}" for number in range(40) for text in tiny.TEXT)  # 2 MB, in one passage


@pytest.mark.parametrize("use", [lambda m: wb.perplexity(m, BOOK, text_tokens=300), lambda m: split_text(m, BOOK, 300)])
def test_only_the_part_of_a_long_passage_that_is_used_is_tokenised(llama, monkeypatch, use):
    sizes, original = [], type(llama.tokenizer)._encode_plus
    spy = lambda self, text, *args, **options: sizes.append(len(text)) or original(self, text, *args, **options)  # noqa: E731
    monkeypatch.setattr(type(llama.tokenizer), "_encode_plus", spy)
    use(llama)
    assert 0 < sum(sizes) < len(BOOK) / 20


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_passage_read_in_pieces_has_the_tokens_of_the_whole(llama, monkeypatch, start):
    passage = start + BOOK[:50_000]
    whole = list(text_windows(llama, [passage], 64))
    monkeypatch.setattr(tokens, "_LONG", 1000)
    assert list(text_windows(llama, [passage], 64)) == whole


@pytest.mark.parametrize("text", [BOOK, tiny.TEXT[0] * 3000], ids=["varied", "repeating"])
def test_the_two_halves_of_a_long_text_share_no_window(llama, text):
    guard, other = split_text(llama, text, 256)
    assert guard and other and not set(guard) & set(other)


@pytest.mark.parametrize("shared", [True, False])
def test_long_cases_get_no_mask_of_their_length_squared(model, monkeypatch, shared):
    for name in ("CPU_BUDGET", "MAX_OWN", "MAX_TRUNK"):
        monkeypatch.setattr(runner, name, 30)
    starts = [tiny.TEXT[0][:200], tiny.TEXT[0 if shared else 1][:200]]
    cases = [wb.Case(f"{start} {word}", " is", " are") for start, word in zip(starts, ("one", "the"), strict=True)]
    sizes, mask = [0], packing._tree_mask
    monkeypatch.setattr(packing, "_tree_mask", lambda batch, *args: sizes.append(len(batch.sees)) or mask(batch, *args))
    close(MarginTask(model, cases).values(), tiny.margins(model, cases))
    close(wb.attribute(model, cases).baseline, tiny.margins(model, cases))
    assert max(sizes) <= 30


def test_a_workbook_is_read_by_its_cells_and_not_by_its_extent(tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt", "correct", "wrong", "group"], ["The keys", "are", "is"]):
        book.active.append(row)
    book.active["D2"]._hyperlink = openpyxl.worksheet.hyperlink.Hyperlink("D2", location="Sheet!A1")
    for row in (3, 1_000_000):
        book.active.cell(row, 16_384).number_format = "0.00"
    book.save(tmp_path / "wide.xlsx")
    assert wb.read_cases(tmp_path / "wide.xlsx") == [wb.Case("The keys", "are", "is")]


def test_a_value_in_the_far_corner_of_a_workbook_is_refused_and_fills_no_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "correct"])
    book.active["XFD1000000"] = "stray"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(wb.WorkbenchError, match="Cell limit exceeded"):
        wb.read_cases(tmp_path / "far.xlsx")


def test_the_check_for_converted_numbers_is_linear(monkeypatch):
    calls, original = [], conversions._as_number
    monkeypatch.setattr(conversions, "_as_number", lambda *args: calls.append(0) or original(*args))
    conversions.check_unconverted(wb.Case(" ".join(f"{n}.5" for n in range(500)), "up", "down"))
    assert len(calls) <= 4 * 500
