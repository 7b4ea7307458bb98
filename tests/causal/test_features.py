"""Sparse autoencoders, with SAELens's and sparsify's own classes, against a plain hook that calls them."""

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close
from torch import nn

import workbench as wb

SITE = "blocks.1.hook_resid_post"


class Plain(nn.Module):
    def __init__(self, width=32, out=None):
        super().__init__()
        self.up, self.down = nn.Linear(width, 64), nn.Linear(64, out or width)

    def encode(self, x):
        return self.up(x).relu()

    def decode(self, features):
        return self.down(features)


def lens(kind="Standard", **settings):
    import sae_lens

    return getattr(sae_lens, f"{kind}SAE")(getattr(sae_lens, f"{kind}SAEConfig")(d_in=32, d_sae=64, **settings))


def sparsify(**settings):
    from sparsify import SparseCoder, SparseCoderConfig

    return SparseCoder(32, SparseCoderConfig(num_latents=64, k=8, **settings))


SAES = {
    "plain": Plain,
    "SAELens": lens,
    "SAELens, top-k": lambda: lens("TopK", k=8),
    "SAELens, rescaled": lambda: lens("JumpReLU", normalize_activations="constant_norm_rescale"),
    "SAELens, layer norm": lambda: lens(normalize_activations="layer_norm"),
    "sparsify": sparsify,
}


@pytest.fixture(params=SAES)
def sae(request):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return SAES[request.param]()


def rebuilt(sae, x, change=lambda features: features):
    found = sae.encode(x)
    if isinstance(found, torch.Tensor):
        return sae.decode(change(found))
    dense = change(torch.zeros(len(x), 64).scatter(1, found.top_indices, found.top_acts))
    return sae.decode(dense, torch.arange(64).expand_as(dense))


def margins_with(model, sae, index, scale=1.0, offset=0.0):
    one = torch.eye(64)[index]

    def hook(module, args, x):
        return x + rebuilt(sae, x[0], lambda f: f + one * (f * (scale - 1) + offset)) - rebuilt(sae, x[0])

    with model.hf.model.layers[1].register_forward_hook(hook):
        return tiny.margins(model)


def test_features_are_recorded_attributed_ablated_and_steered(llama, sae):
    before, neurons = tiny.margins(llama), wb.attribute(llama, CASES).scores
    with wb.attach_sae(llama, sae, SITE) as features:
        assert features.site in llama.sites and features.n_features == 64 and SITE in repr(llama)
        with llama.record(features.site, SITE) as seen:
            close(tiny.margins(llama), before, 0)
        with torch.no_grad():
            rebuilt(sae, seen[SITE][0], lambda expected: close(seen[features.site][0], expected) or expected)
        found = wb.attribute(llama, CASES, units="features")
        (top,) = found.top(1)
        assert top == features[top.index] == wb.Feature(1, top.index) and wb.plot(found)
        up, down = (margins_with(llama, sae, top.index, scale).mean() for scale in (1.01, 0.99))
        assert found[top] == pytest.approx((up - down) / 0.02, rel=0.02)
        close(wb.effects(llama, CASES, [top]).changes[0], margins_with(llama, sae, top.index, 0) - before)
        with wb.steer(llama, features.site, torch.eye(64)[3], strength=2):
            steered = wb.score(llama, CASES).margins
        close(steered, margins_with(llama, sae, 3, offset=2))
        with wb.ablate(llama, top, mode="scale", value=1):  # the gradient passes through unchanged
            close(wb.attribute(llama, CASES).scores, neurons)
    assert features.site not in llama.sites and not tiny.leftovers(llama)
    assert all(weight.grad is None for weight in sae.parameters())


def test_an_sae_reads_after_the_edits_of_its_site_however_the_blocks_nest(llama):
    features = wb.attach_sae(llama, sae := Plain(), SITE)
    with llama.record(features.site) as seen, llama.edit(SITE, torch.ones_like):
        tiny.margins(llama)
    close(seen[features.site][0, 0], sae.encode(torch.ones(32)))


def test_saes_at_several_sites_of_one_module(llama):
    sites = ["blocks.1.hook_resid_pre", SITE, "blocks.1.attn.hook_z", "blocks.1.hook_attn_out"]
    saes = [Plain(), Plain(), lens(reshape_activations="hook_z"), Plain()]
    attached = [wb.attach_sae(llama, sae, site) for sae, site in zip(saes, sites, strict=True)]
    found = wb.activations(llama, CASES, [*sites, *(each.site for each in attached)])
    for sae, site, each in zip(saes, sites, attached, strict=True):
        close(found[each.site], sae.encode(found[site]))
    with pytest.raises(wb.WorkbenchError, match="'hook_resid_pre features'"):
        wb.attribute(llama, CASES, units="features")
    (top,) = wb.attribute(llama, CASES, units="attn.hook_z features").top(1)
    assert top.at == "attn.hook_z" and np.abs(wb.effects(llama, CASES, [top]).changes).max() > 0


def test_saelens_knows_its_site_and_whether_its_stream_was_centred(llama):
    sae = lens()
    sae.cfg.metadata.hook_name = SITE
    sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    features = wb.attach_sae(llama, sae)
    stream, found = map(wb.activations(llama, CASES, [SITE, features.site]).get, [SITE, features.site])
    close(found, sae.encode(stream - stream.mean(1, keepdim=True)))
    with pytest.warns(UserWarning, match=f"trained on {SITE}"):
        wb.attach_sae(llama, sae, "blocks.0.hook_resid_post")


def test_the_explained_variance_is_whole_for_an_exact_sae(llama):
    exact = Plain()
    exact.up.weight.data = torch.cat([torch.eye(32), -torch.eye(32)])
    exact.down.weight.data, exact.up.bias, exact.down.bias = exact.up.weight.data.T, None, None
    assert "explains 100%" in repr(wb.attach_sae(llama, exact, SITE))
    assert wb.attach_sae(llama, Plain(), SITE).explained_variance < 0.3


def test_bad_input(llama):
    for call, message in (
        (lambda: wb.attribute(llama, CASES, units="features"), "No SAE is attached"),
        (lambda: wb.ablate(llama, wb.Feature(1, 0)), "Call wb.attach_sae first"),
        (lambda: wb.attach_sae(llama, Plain(48), SITE), "has width 32, but the SAE cannot take that"),
        (lambda: wb.attach_sae(llama, Plain(out=48), SITE), "decodes to width 48"),
        (lambda: wb.attach_sae(llama, lens(), "blocks.1.mlp.hook_post"), "has width 48, but the SAE takes width 32"),
        (lambda: wb.attach_sae(llama, sparsify(transcode=True), SITE), "transcoder"),
        (lambda: wb.attach_sae(llama, Plain()), "Name the site"),
        (lambda: wb.attach_sae(llama, Plain(), "model.layers.1"), "one of model.sites"),
        (lambda: wb.attach_sae(llama, Plain(), "hook_embed"), "belongs to no layer"),
        (lambda: wb.attach_sae(llama, Plain(), "blocks.1.attn.hook_pattern"), "depends on the prompt's length"),
        (lambda: wb.attach_sae(llama, nn.Linear(2, 2), SITE), "needs the methods encode and decode"),
        (lambda: wb.attach_sae(llama, Plain(), SITE)[64], "features 0 to 63"),
        (lambda: wb.ablate(llama, wb.Feature(0, 0)), f"There is one at {SITE}"),
        (lambda: wb.Repair.of(llama, [wb.Feature(1, 0)]), "no weights of their own"),
        (lambda: wb.Repair.of(llama, [wb.Feature(0, 0)]), "no SAE is attached there"),
        (lambda: wb.attach_sae(llama, Plain(), f"{SITE}.hook_sae_acts_post"), "features of another one"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            call()
