from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

import workbench as wb
from workbench.studies.memorization import extraction
from workbench.studies.memorization.report import Settings
from workbench.studies.memorization.windows import cut_windows

TEXT = " ".join(tiny.TEXT[:3])
SHORT = {"prefix": 6, "suffix": 4, "control": False}


def reference(model, ids, suffix, temperature=1.0, top_k=None):
    """By stock transformers and its own samplers' rules."""
    logits = TemperatureLogitsWarper(temperature)(None, tiny.logits(model, torch.tensor([ids]))[0, -suffix - 1 : -1])
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return float(logits.log_softmax(1)[range(suffix), ids[-suffix:]].sum())


def test_probabilities_are_those_of_stock_transformers(model):
    found = wb.extraction(model, TEXT, stride=13, temperature=0.7, top_k=420, **SHORT)
    bos, *body = model.tokenizer(TEXT).input_ids
    every = [[bos, *body[start : start + 9]] for start in range(0, len(body) - 8, 13)]
    tiny.close(found.log_probs, [reference(model, ids, 4, 0.7, 420) for ids in every])
    tiny.close(found.log_probs_without_top_k, [reference(model, ids, 4, 0.7) for ids in every])
    assert 0 < np.isinf(found.log_probs).sum() < len(every)
    assert list(found.to_frame()["suffix"]) == [model.tokenizer.decode(ids[-4:]) for ids in every]


@pytest.fixture(scope="module")
def learner():
    """It has half learnt the start of TEXT."""
    model = wb.load(tiny.stock(), tiny.tokenizer("$A"))
    ids, optimizer = torch.tensor([model.tokenizer(TEXT).input_ids[:60]]), torch.optim.Adam(model.hf.parameters(), 0.01)
    while (loss := model.hf(ids, labels=ids).loss) > 0.3:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, 40), (1.5, 3), (0.8, None)])
def test_the_probability_is_how_often_sampling_gives_the_suffix(learner, temperature, top_k):
    chance = np.exp(wb.extraction(learner, TEXT, temperature=temperature, top_k=top_k, **SHORT).log_probs[0])
    ids, draws = learner.tokenize(TEXT[:99])[:, :10], 4000
    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = {"do_sample": True, "temperature": temperature, "top_k": top_k or 0, "max_new_tokens": 4}
        sampled = learner.hf.generate(ids[:, :6].expand(draws, -1), **settings)
    assert 0.05 < chance < 0.95
    assert stats.binomtest(int((sampled == ids).all(1).sum()), draws, chance).pvalue > 0.001


def test_greedy_is_what_generation_gives_and_the_control_is_not_extracted(learner):
    found = wb.extraction(learner, TEXT, stride=20, prefix=6, suffix=4)
    ids = torch.tensor([learner.tokenizer(TEXT).input_ids])
    parts = [ids[:, start : start + 10] for start in range(0, ids.shape[1] - 9, 20)]
    expected = [torch.equal(learner.hf.generate(part[:, :6], max_new_tokens=4), part) for part in parts]
    assert list(found.greedy) == expected and 0 < sum(expected) < len(expected)
    assert list(np.exp(wb.extraction(learner, TEXT, stride=20, temperature=0, **SHORT).log_probs)) == expected
    own = wb.extraction(learner, TEXT, prefix=6, suffix=4, stride=20, control=tiny.OTHER_TEXT[:5])
    assert own.coverage() > 0 == own.control.coverage() and set(own.control.passages) == set(range(5))
    assert found.control.settings == replace(found.settings, stride=50) and found.control.coverage() == 0


@pytest.fixture(scope="module")
def shared_llama():
    return tiny.build()


@given(text=st.text("the cat “é”😀\r\n9", min_size=40, max_size=200), stride=st.integers(1, 12))
def test_pieces_give_the_whole_texts_tokens_and_true_offsets(shared_llama, text, stride):
    tokenizer = shared_llama.tokenizer
    settings = Settings(prefix=3, suffix=4, stride=stride, stride_unit="tokens", temperature=1.0, top_k=None)
    body = tokenizer(text, add_special_tokens=False).input_ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.model.tokens._PIECE", 17)
        patch.setattr("workbench.model.tokens._MARGIN", 30)
        found = list(cut_windows(shared_llama, [text], settings))
    expected = [(1, *body[start : start + 6]) for start in range(0, len(body) - 5, stride)]
    assert [window.prefix + window.suffix for window in found] == expected
    for window in found:
        decoded, written = tokenizer.decode(window.suffix), text[window.start : window.end]
        assert decoded == written or ("�" in decoded and decoded.strip("�") in written)


def test_the_papers_stride_tokenises_each_window_afresh(llama):
    found = wb.extraction(llama, TEXT, stride=10, stride_unit="characters", top_k=None, **SHORT)
    every = [llama.tokenizer(TEXT[start:]).input_ids[:10] for start in range(0, len(TEXT), 10)]
    every = [ids for ids in every if len(ids) == 10]
    tiny.close(found.log_probs, [reference(llama, ids, 4) for ids in every])
    assert list(found.to_frame()["suffix"]) == [llama.tokenizer.decode(ids[-4:]) for ids in every]


def test_a_file_with_a_mark_and_windows_line_ends_is_read_as_python_reads_it(llama, tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(TEXT.replace(". ", ".\n"), encoding="utf-8-sig", newline="\r\n")
    found, plain = (wb.extraction(llama, text, **SHORT) for text in (path, path.read_text(encoding="utf-8-sig")))
    assert found.to_dict() == plain.to_dict()


@pytest.mark.parametrize("stride", [1, 4, 9])
def test_coverage_counts_each_character_once(llama, stride):
    found = wb.extraction(llama, [TEXT, "Short.", tiny.TEXT[5]], stride=stride, top_k=None, **SHORT)
    frame, threshold = found.to_frame(), np.exp(np.quantile(found.log_probs, 0.7)) * 1.0001

    def characters(rows):
        return len({(row.passage, at) for row in rows.itertuples() for at in range(row.start, row.end)})

    assert found.coverage(threshold) == characters(frame[frame["probability"] >= threshold]) / characters(frame)
    assert "1 of 3 passages" in repr(found)


def test_the_samples_needed_are_the_fewest_that_reach_the_confidence(llama):
    chances = np.array([1, 0.95, 0.5, 0.01, 1e-20])
    found = replace(wb.extraction(llama, TEXT, **SHORT), log_probs=np.append(np.log(chances), -np.inf))
    assert list(found.samples(0.9)) == [1, 1, *stats.geom.ppf(0.9, chances[2:4]), pytest.approx(2.302585e20), np.inf]


def test_models_are_compared_by_name_or_from_folders(learner, tmp_path):
    found = wb.compare_extraction({"learner": learner, "new": tiny.build().save(tmp_path)}, TEXT, **SHORT)
    assert found["learner"].coverage() > 0 == found["new"].coverage()
    tiny.close(found["learner"].log_probs, wb.extraction(learner, TEXT, **SHORT).log_probs)
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'learner'"):
        found["lerner"]


def test_a_bad_last_model_is_refused_before_the_first_runs(llama, tmp_path, monkeypatch):
    (llama.save(tmp_path) / "model.safetensors").write_bytes(b"cut")
    monkeypatch.setattr(extraction.runner, "forward", None)
    with pytest.raises(wb.WorkbenchError, match="truncated"):
        wb.compare_extraction([llama, tmp_path], TEXT)


def test_ctrl_c_keeps_the_finished_windows(llama, monkeypatch):
    whole, finished, original = wb.extraction(llama, TEXT, stride=5, **SHORT), [], extraction.runner.forward

    def forward(model, batch):
        if len(finished) >= 30:
            raise KeyboardInterrupt
        finished.extend(batch.rows)
        return original(model, batch)

    monkeypatch.setattr(extraction.runner, "forward", forward)
    part = wb.extraction(llama, TEXT, stride=5, **SHORT)
    assert part.interrupted and "Interrupted" in repr(part)
    tiny.close(part.log_probs_without_top_k, whole.log_probs_without_top_k[: len(finished)])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Too short.", {}, "text is shorter than one window"),
        (TEXT, {"control": "Too short."}, "control is shorter than one window"),
        (TEXT + "\ud800", {}, "surrogate"),
        (None, {}, "Give the text"),
        (TEXT, {"prefix": 300}, "context"),
        (TEXT, {"stride": 0}, "stride must be"),
        (TEXT, {"stride_unit": "words"}, "stride_unit must be"),
        (TEXT, {"temperature": -1}, "temperature must be"),
        (TEXT, {"top_k": 0}, "top_k must be"),
    ],
)
def test_bad_input_is_explained(llama, text, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.extraction(llama, text, **options)


def test_nan_weights_give_no_probability(llama):
    llama.hf.lm_head.weight.data[7, 0] = torch.nan
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        wb.extraction(llama, TEXT)
