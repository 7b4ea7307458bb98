"""Labels, concepts and clusters, on a model with a neuron whose meaning is known."""

import copy

import numpy as np
import planted
import pytest
import tiny
import torch
from planted import CULPRIT, passages
from tiny import close

import workbench as wb
from workbench.studies.meanings.descriptions import gather_evidence
from workbench.studies.meanings.embedder import load_embedder
from workbench.studies.meanings.labels import Contexts, Simulator
from workbench.studies.meanings.vectors import NeuronVectors

SEEN = [*passages("+"), *passages("="), *passages(" ")]
UNSEEN = {"plus": passages("+", seed=1), "equals": passages("=", seed=1)}
TEST = [*UNSEEN["plus"], *UNSEEN["equals"]]


@pytest.fixture(scope="module")
def faulty():
    return planted.faulty()


@pytest.fixture(scope="module")
def known(faulty, embedder):
    return {"atlas": wb.atlas(faulty, SEEN), "embedder": embedder}


def test_the_planted_neuron_is_described(faulty, known):
    found, other = wb.describe(faulty, CULPRIT, text=TEST, **known)
    assert (found.sign, found.label, found.tokens) == (1, '"+"', ["+"]) and found.score > 0.95
    assert (found.promotes[0], found.suppresses[0]) == (" the", " a")
    assert (other.sign, other.label) == (-1, "unexplained")


@pytest.mark.parametrize(
    ("label", "holds"),
    [
        ('"+"', True),
        ('signs such as "+"', True),
        ('"="', False),
        ('after "+"', False),
        ('not "+"', False),
        ('a "\\x" or "', False),
        (None, False),
    ],
)
def test_any_describers_label_is_put_to_the_test(faulty, known, label, holds):
    found = wb.describe(faulty, CULPRIT, text=TEST, describer=lambda given: given.guess or label, **known)[0]
    assert (found.guess, found.explained, found.label) == (label, holds, label if holds else "unexplained")


def test_the_score_is_the_correlation_with_firing(faulty, known):
    found = wb.describe(faulty, CULPRIT, text=TEST, describer=lambda _: '"+", "="', **known)[0]
    real, said = [], []
    for text in TEST:
        with faulty.record(CULPRIT.site) as seen:
            faulty.hf(ids := faulty.tokenize(text))
        real += (seen[CULPRIT.site][0, 1:, 7] - known["atlas"][CULPRIT].positive.peak / 4).clamp(min=0).tolist()
        said += [faulty.tokenizer.decode(token) in ("+", "=") for token in ids[0, 1:]]
    close(found.score, np.corrcoef(real, said)[0, 1])


def test_text_that_made_a_label_does_not_score_it(faulty, embedder):
    atlas = wb.atlas(faulty, passages("+", 4))
    found = wb.describe(faulty, CULPRIT, atlas=atlas, text=passages("+", 4) + passages("="), embedder=embedder)[0]
    assert found.guess and (found.score, found.label) == (None, "unexplained")


def test_a_label_needs_other_text_and_enough_of_it_and_does_not_depend_on_it(faulty, known):
    with pytest.raises(wb.WorkbenchError, match="made from this text"):
        wb.describe(faulty, CULPRIT, text=SEEN, **known)
    neurons = [wb.Neuron(1, index) for index in range(10)]
    few, many = (wb.describe(faulty, neurons, text=text, **known) for text in (TEST[:2], TEST))
    assert [each.guess for each in few] == [each.guess for each in many]
    assert {each.score for each in few} == {None} and many[14].explained


def test_a_concept_keeps_its_signs_and_stands_for_its_neurons(faulty, known):
    concept = wb.find_concept(faulty, "=", count=12, **known)
    described = wb.describe(faulty, concept, cases=planted.cases(4), text=TEST, **known)
    assert [each.sign for each in described] == list(np.sign(concept.levels))
    groups = wb.cluster(faulty, concept, groups=3, **known)
    assert sorted(level for group in groups for level in group.levels) == sorted(concept.levels)
    assert wb.separation(faulty, groups, UNSEEN).auc.shape == (3, 2)


def test_what_each_form_of_label_predicts(known):
    windows = [["<s>", "x", " May", "y", "q", "q", "q", "may"], ["<s>", *"abcdefghijklmnopqrstuvwxyz".replace("q", "")]]
    meanings = NeuronVectors(known["atlas"], load_embedder(known["embedder"]))

    def places(label):
        return Simulator(meanings, windows).predict(label, Contexts.of(meanings, windows)).nonzero().flatten().tolist()

    assert places('"May"') == [1, 6]
    assert places('after "may", "\\n"') == [2]
    assert places('"May" near q') == [6]
    assert 5 in places("q") and max(places("q")) < 7
    assert places('The word after "May" or "z".') == [2]
    assert not places('""')


def test_promoted_tokens_are_those_of_the_last_layers_real_effect(model, family):
    if family == "opt-350m":
        pytest.skip("its stream is normalised after each block, so there is no direct path")
    neuron = wb.Neuron(2, 5)
    found = gather_evidence(model, wb.atlas(model, "the keys", neurons=[neuron]), neuron, 1)
    twin = wb.load(copy.deepcopy(model.hf), model.tokenizer)
    twin.hf.config.final_logit_softcapping = None

    def logits(value):  # the MLP's output alone, with and without the neuron
        with (
            twin.edit(neuron.site, lambda x: value * torch.eye(48)[5].expand_as(x)),
            twin.record("blocks.2.hook_mlp_out") as seen,
            twin.edit("blocks.2.hook_resid_post", lambda x: seen["blocks.2.hook_mlp_out"] * (value > 0)),
        ):
            return tiny.logits(twin, torch.tensor([[1]]))[0, 0]

    moved = logits(1e4) - logits(0)
    assert found.promotes == model.encoder.token_labels(moved.topk(5).indices.tolist())
    assert found.suppresses == model.encoder.token_labels((-moved).topk(5).indices.tolist())


def test_cases_choose_the_sign(known, embedder):
    flipped = planted.faulty()
    mlp = flipped.hf.model.layers[1].mlp
    mlp.up_proj.weight.data[7] *= -1
    mlp.down_proj.weight.data[:, 7] *= -1
    options = {"cases": planted.cases(8), "atlas": wb.atlas(flipped, SEEN), "embedder": embedder}
    (found,) = wb.describe(flipped, [CULPRIT], text=TEST, **options)
    assert (found.sign, found.label, found.promotes[0]) == (-1, '"+"', " the")
    assert wb.cluster(flipped, [CULPRIT], **options)[0].levels[0] < 0


@pytest.mark.parametrize("query", [{"phrase": "+"}, {"examples": ["+++", "a+b+c+"]}])
def test_a_concept_is_found_and_separates_unseen_text(faulty, known, query):
    assert CULPRIT in wb.find_concept(faulty, **query, count=3, **known).neurons
    concepts = {"plus": wb.find_concept(faulty, **query, count=3, **known)}
    found = wb.separation(faulty, concepts, UNSEEN)
    own, other = found.strengths[:12, 0], found.strengths[12:, 0]
    close(found.auc[0, 0], np.mean(own[:, None] > other) + np.mean(own[:, None] == other) / 2)
    assert found.to_frame()["auc"][0] > 0.9


def test_suppressing_and_amplifying(faulty, known):
    (concept,) = wb.cluster(faulty, [CULPRIT], **known)
    cases = planted.cases(8)
    with concept.suppressed(faulty):
        close(wb.score(faulty, cases).margins, wb.score(tiny.scaled_weights(faulty, [CULPRIT], 0), cases).margins)
    with concept.amplified(faulty, strength=2), faulty.record(CULPRIT.site) as seen:
        faulty.hf(faulty.tokenize("no sign"))
    level = np.mean([each.activations[each.peak_index] for each in known["atlas"][CULPRIT].positive.exemplars])
    close(seen[CULPRIT.site][0, -1, 7], 2 * level, 0.02)
    with pytest.raises(wb.WorkbenchError, match="has other weights"):
        concept.suppressed(tiny.build())


def test_clusters_keep_like_with_like(embedder):
    model = planted.faulty()
    mlp, equals = model.hf.model.layers[1].mlp, model.tokenizer.encode("=", add_special_tokens=False)[0]
    model.hf.model.embed_tokens.weight.data[equals, 2] = 3
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight.data[:6] = torch.eye(32)[[1, 2, 1, 2, 1, 0]] * torch.tensor([1, 1, 2, 2, 3, 0])[:, None]
    neurons = [wb.Neuron(1, index) for index in range(6)]
    found = wb.cluster(model, neurons, groups=2, atlas=wb.atlas(model, SEEN), embedder=embedder)
    assert [sorted(neuron.index for neuron in group.neurons) for group in found] == [[0, 2, 4], [1, 3]]
    assert found.silent == neurons[5:] and found[found[1].name] is found[1]
    assert found[1].name in found and found[1] in found and "absent" not in found


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, known: wb.find_concept(m, " ", **known), "Give a phrase"),
        (lambda m, known: wb.find_concept(m, ["texts"], **known), "examples="),
        (lambda m, known: wb.find_concept(m, "a", count=999, **known), "Ask for fewer"),
        (lambda m, known: wb.find_concept(m, "a", embedder=len), "embedder must"),
        (lambda m, known: wb.describe(m, CULPRIT, atlas="folder", embedder=known["embedder"]), "atlas must"),
        (lambda m, known: wb.describe(m, CULPRIT, text=TEST, describer=lambda _: 3, **known), "string or None"),
        (lambda m, known: wb.cluster(m, [CULPRIT], **known)["absent"], "no group"),
        (lambda m, known: wb.separation(m, [CULPRIT]), "Give a concept"),
        (lambda m, known: wb.separation(m, wb.find_concept(m, "a", **known), {"one": "text"}), "two topics"),
    ],
)
def test_bad_input(faulty, known, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(faulty, known)


@pytest.mark.real
def test_a_real_model_has_date_neurons():
    model = wb.load("distilbert/distilgpt2", device="cpu")
    atlas = wb.atlas(model, [text for passages in wb.topics().values() for text in passages[:5]])
    held_out = {topic: passages[:3] for topic, passages in wb.topics(held_out=True).items()}
    dates = wb.find_concept(model, "months and dates", count=20, atlas=atlas)
    assert wb.separation(model, {"dates": dates}, held_out).to_frame()["auc"][0] > 0.9
    labels = wb.describe(model, dates, atlas=atlas, text=[text for each in held_out.values() for text in each])
    assert sum(entry.explained for entry in labels) >= 5
