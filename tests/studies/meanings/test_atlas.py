"""The atlas against brute force on stock transformers, and its cache, resumption and files."""

import gc
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tiny import TEXT, close

import workbench as wb
from workbench.cases.text import read_text
from workbench.model.families import Anatomy
from workbench.studies.meanings import indexing, statistics
from workbench.studies.meanings.caching import AtlasCache

PASSAGES = [text[:150] for text in TEXT[:14]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "atlases"


def by_plain_hooks(model, layer):
    """For each passage, its tokens and its [token, neuron] activations."""
    seen, ids = [], [model.tokenizer(text).input_ids for text in PASSAGES]
    with Anatomy(model.hf).down[layer].register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, -2))):
        for row in ids:
            tiny.logits(model, torch.tensor([row]))
    return [model.encoder.sequence_texts(row) for row in ids], [values.numpy() for values in seen]


def same(one, other):
    assert one.source == other.source and one.pieces == other.pieces
    torch.testing.assert_close(one.tensors, other.tensors, rtol=0, atol=0, equal_nan=True)


def test_it_agrees_with_brute_force(model):
    atlas = wb.atlas(model, PASSAGES, exemplars=4)
    pieces, values = by_plain_hooks(model, 1)
    body = np.concatenate([each[1:] for each in values])
    assert (len(atlas), atlas.source.tokens) == (3 * 48, len(body))
    for index in range(0, 48, 5):
        profile, own = atlas[wb.Neuron(1, index)], body[:, index]
        close([profile.mean, profile.std], [own.mean(), own.std()])
        exact = np.quantile(own, list(profile.quantiles), method="inverted_cdf")
        np.testing.assert_allclose(list(profile.quantiles.values()), exact, rtol=0.25, atol=1e-4)
        for side in (profile.positive, profile.negative):
            peaks = np.array([(side.sign * each[1:, index]).max() for each in values])
            best = np.sort(peaks[peaks > 0])[::-1][:4]
            close([side.sign * each.activations[each.peak_index] for each in side.exemplars], best, 0.01)
            low, high = ((side.sign * own > best[:1].sum() / 4 * share).mean() for share in (1.25, 0.8))
            assert low - 1e-6 <= side.rate <= high + 1e-6
            for each in side.exemplars:  # each is a real place in the text, with the activations that it had there
                places = [
                    rows[at : at + len(each.tokens), index]
                    for tokens, rows in zip(pieces, values, strict=True)
                    for at in range(len(tokens))
                    if tokens[at : at + len(each.tokens)] == each.tokens
                ]
                assert any(np.allclose(real[1:], each.activations[1:], rtol=0.01, atol=1e-4) for real in places)


def test_quantiles_and_rates_are_close_on_much_data():
    values = torch.randn(20_001, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.01, 1, 300])
    found = statistics.new_statistics(3, 2, torch.device("cpu"))
    statistics.add(found, values, torch.zeros(len(values), dtype=torch.long), [torch.arange(len(values))])
    found, body = statistics.summarise(found, 20_000), values[1:]
    error = found["quantiles"] - body.quantile(torch.tensor(statistics.QUANTILES), dim=0).T
    assert (error.abs() / body.std(0)[:, None]).max() < 0.15
    close(found["rates"][:, 0], (body > body.amax(0) / 4).float().mean(0), 0.005)


def test_a_chosen_few_get_what_they_get_among_all(llama):
    few = [wb.Neuron(1, 9), wb.Neuron(0, 30), wb.Neuron(1, 2)]
    part, whole = wb.atlas(llama, PASSAGES, neurons=few), wb.atlas(llama, PASSAGES)
    close(part.to_frame(), whole.to_frame().iloc[[30, 50, 57]])
    assert [str(part[neuron]) for neuron in few] == [str(whole[neuron]) for neuron in few]
    with pytest.raises(wb.WorkbenchError, match="not among the 3 neurons"):
        part[wb.Neuron(0, 0)]


def test_memory_does_not_grow_with_the_corpus(llama, monkeypatch):
    monkeypatch.setattr(indexing, "_PASSES_PER_ROUND", 4)
    sizes, add = [], indexing._Indexer._add

    def watched(run, group):
        add(run, group)
        if len(sizes) < 2 or run.tally.windows > 140:
            sizes.append(sum(each.numel() for each in gc.get_objects() if type(each) is torch.Tensor))

    monkeypatch.setattr(indexing._Indexer, "_add", watched)
    gc.collect()
    wb.atlas(llama, [*TEXT, *tiny.OTHER_TEXT], cache=False)
    assert len(sizes) > 2 and sizes[-1] <= sizes[1]


def test_ctrl_c_in_the_middle_of_a_pass_loses_nothing_and_counts_nothing_twice(llama, monkeypatch, cache):
    calls, add = [], statistics.add

    def interrupted(*args):
        calls.append(add(*args))
        if len(calls) == 5:  # the second layer of the second pass
            signal.raise_signal(signal.SIGINT)

    whole = wb.atlas(llama, PASSAGES, cache=False)
    assert not cache.exists()
    monkeypatch.setattr(statistics, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wb.atlas(llama, PASSAGES)
    assert len(calls) == 6 and not tiny.leftovers(llama)
    same(wb.atlas(llama, PASSAGES), whole)
    resumed = len(calls)
    wb.atlas(llama, PASSAGES, cache=False)
    assert len(calls) == 2 * resumed and not list(cache.glob("*.unfinished"))


def in_three_parts(model, items, work):
    """As three processes would divide the items."""
    return [work(items[start::3]) for start in range(min(3, len(items)))]


def test_rounds_in_parts_give_the_atlas_of_the_whole(llama, monkeypatch):
    whole = wb.atlas(llama, PASSAGES, exemplars=3, cache=False)
    monkeypatch.setattr(indexing, "in_parts", in_three_parts)
    monkeypatch.setattr(indexing, "_PASSES_PER_ROUND", 4)
    merged = wb.atlas(llama, PASSAGES, exemplars=3, cache=False)
    assert merged.source == whole.source
    close(merged.to_frame(), whole.to_frame())
    assert torch.equal(merged.tensors["peaks"], whole.tensors["peaks"])
    for name in ("ids", "activations"):  # what follows a peak may differ, where passages that start alike tie
        up_to_peaks = [atlas.tensors[name][..., : statistics.BEFORE + 1] for atlas in (merged, whole)]
        torch.testing.assert_close(*up_to_peaks, equal_nan=True)


@pytest.mark.parametrize("damage", ["a damaged state", "another file", "a file for a folder"])
def test_a_spoilt_unfinished_atlas_does_not_stop_the_work(llama, cache, monkeypatch, damage):
    expected = wb.atlas(llama, PASSAGES)
    (folder,) = cache.iterdir()
    shutil.rmtree(folder)
    path = folder.with_suffix(".unfinished")
    if damage != "a file for a folder":
        path.mkdir()
        path /= "state.safetensors" if damage == "a damaged state" else "notes.txt"
    path.write_bytes(b"damaged")
    monkeypatch.setattr(indexing, "_SAVE_EVERY", -1)
    monkeypatch.setattr(indexing, "_PASSES_PER_ROUND", 2)
    same(wb.atlas(llama, PASSAGES), expected)
    same(wb.Atlas.load(folder), expected)


def test_losing_the_race_to_cache_an_atlas_is_silent_and_keeps_the_winners(llama, cache, capsys):
    winner, loser = (wb.atlas(llama, text, cache=False) for text in PASSAGES[:2])
    AtlasCache("key").write(winner)
    AtlasCache("key").write(loser)
    same(wb.Atlas.load(cache / "key"), winner)
    assert "not cached" not in capsys.readouterr().err


def test_a_cached_atlas_that_the_system_refuses_to_read_is_kept(llama, cache, monkeypatch):
    def refuse(path):
        raise PermissionError

    first = wb.atlas(llama, PASSAGES[:2])
    monkeypatch.setattr("workbench.studies.meanings.atlas.load_file", refuse)
    (folder,) = cache.iterdir()
    assert AtlasCache(folder.name).read() is None and (folder / "atlas.json").exists()
    same(wb.atlas(llama, PASSAGES[:2]), first)


def test_the_cache_is_by_weights_text_and_settings(llama, cache, monkeypatch):
    first = wb.atlas(llama, PASSAGES)
    with monkeypatch.context() as patch:
        patch.setattr(statistics, "add", None)
        same(wb.atlas(tiny.build(), PASSAGES), first)
    (folder,) = cache.iterdir()
    (folder / "atlas.safetensors").write_bytes(b"damaged")
    same(wb.atlas(llama, PASSAGES), first)
    same(wb.Atlas.load(folder), first)
    wb.atlas(tiny.scaled_weights(llama, [wb.Neuron(0, 0)], 0.5), PASSAGES)
    wb.atlas(llama, PASSAGES[1:])
    wb.atlas(llama, PASSAGES, exemplars=3)
    wb.atlas(llama, PASSAGES, window=32)
    assert len(list(cache.iterdir())) == 5


def test_an_unwritable_cache_costs_only_a_message(llama, cache, capsys):
    cache.parent.write_text("a file")
    assert len(wb.atlas(llama, PASSAGES)) and "not cached" in capsys.readouterr().err


def test_it_refuses_other_weights_but_not_another_dtype(llama):
    atlas = wb.atlas(llama, PASSAGES)
    with pytest.raises(wb.WorkbenchError, match="has other weights"):
        wb.find_concept(tiny.scaled_weights(llama, [wb.Neuron(2, 0)], 0), examples="1+1", atlas=atlas)
    other = tiny.tokenizer()
    other.backend_tokenizer.decoder = None
    with pytest.raises(wb.WorkbenchError, match="another tokenizer"):
        wb.find_concept(wb.load(llama.hf, other), examples="1+1", atlas=atlas)
    rounded = wb.load(tiny.stock().bfloat16(), llama.tokenizer)
    assert wb.find_concept(rounded, examples="1+1", atlas=atlas).neurons


def test_saving_and_loading(llama, tmp_path):
    atlas = wb.atlas(llama, PASSAGES)
    folder = atlas.save(tmp_path / "atlas")
    same(wb.Atlas.load(folder), atlas)
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        atlas.save(folder)
    header = json.loads((folder / "atlas.json").read_text())
    for change, message in (
        ({"version": 2}, "Upgrade"),
        ({"format": "other"}, "not an atlas"),
        ({"sha256": ""}, "damaged"),
        ({"pieces": {}}, "damaged"),
        ({"source": []}, "damaged"),
    ):
        (folder / "atlas.json").write_text(json.dumps(header | change))
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Atlas.load(folder)


def test_format_version_1_opens():
    profile = wb.Atlas.load(Path(__file__).parents[2] / "fixtures" / "atlas-v1")[wb.Neuron(1, 7)]
    (best, _) = profile.positive.exemplars
    assert (best.tokens[best.peak_index], "".join(best.tokens)) == ("+", "<s>1+1")
    assert profile.positive.peak > 1 and profile.positive.rate == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " "}, "empty"),
        ({"neurons": []}, "one or more"),
        ({"neurons": [wb.Head(0, 0)]}, "no heads"),
        ({"neurons": [wb.Neuron(9, 0)]}, "out of range"),
        ({"exemplars": 0}, "at least 1"),
    ],
)
def test_bad_input(llama, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.atlas(llama, **options)


def test_an_edited_model_does_not_get_into_the_cache(llama):
    with wb.ablate(llama, wb.Neuron(0, 0)), pytest.raises(wb.WorkbenchError, match="has hooks"):
        wb.score(llama, tiny.CASES)
        wb.atlas(llama, PASSAGES)


def test_the_corpus_has_two_parts_that_share_nothing():
    search, held_out = wb.topics(), wb.topics(held_out=True)
    assert {len(each) for each in search.values()} == {16} and {len(held_out[topic]) for topic in search} == {8}
    assert read_text(held_out)[:16] == [each[0] for each in held_out.values()]
    assert len({text for part in (search, held_out) for each in part.values() for text in each}) == 16 * 24


def test_an_atlas_serves_its_checkpoint_in_float16_and_no_other(llama):
    half, other = (wb.load(tiny.stock(seed=seed).half(), llama.tokenizer) for seed in (0, 1))
    for made_from, used_on in ((llama, half), (half, llama)):
        atlas = wb.atlas(made_from, PASSAGES[:2], cache=False)
        assert wb.find_concept(used_on, examples=PASSAGES[0], count=2, atlas=atlas).neurons
        with pytest.raises(wb.WorkbenchError, match="other weights"):
            atlas.check(other)
