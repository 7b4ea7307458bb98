"""`wb.attach_sae`: the features of a sparse autoencoder (SAE) become units of the model."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from workbench.causal.activations import token_activations
from workbench.causal.units import Feature, check_units
from workbench.core.dictionary import FEATURES, Dictionary
from workbench.core.sites import check_sites, find_site, site_kind, site_layer, under_features
from workbench.core.structure import PUBLIC
from workbench.inputs.text import read_text
from workbench.loading.model import Model, check_model
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError, is_out_of_memory

_TOKENS = 256  # of the starter corpus, on which the reconstruction is measured


@dataclass(frozen=True, eq=False)
class AttachedSAE:
    """`attached[i]` is feature i. As a `with` block, it detaches the SAE at the end."""

    model: Model = field(repr=False)
    site: str  # that of the features
    n_features: int
    explained_variance: float  # of the activations on ordinary text; near or below 0 for an SAE of another site
    _dictionary: Dictionary = field(repr=False)

    def __getitem__(self, index: int) -> Feature:
        feature = Feature(site_layer(self.site) or 0, index, under_features(site_kind(self.site)))
        check_units(self.model, feature)
        return feature

    def detach(self) -> None:
        if self.model.dictionaries.get(site := under_features(self.site)) is self._dictionary:
            del self.model.dictionaries[site]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return (
            f"An SAE of {self.n_features:,} features at {under_features(self.site)}. It explains "
            f"{self.explained_variance:.0%} of the variance there, on ordinary text."
        )


def attach_sae(model: Model, sae: Any, site: str | None = None) -> AttachedSAE:
    """Make an SAE's features available at a site, in place of any that were there. The model's output does not change.

        features = wb.attach_sae(model, sae, "blocks.6.hook_resid_pre")
        wb.attribute(model, cases, units="features")

    `sae` is from SAELens or sparsify, or is any object with `encode` and `decode`. One from SAELens knows its site.
    """
    check_model(model)
    if not all(callable(getattr(sae, name, None)) for name in ("encode", "decode")):
        raise WorkbenchError(f"An SAE needs the methods encode and decode, and a {type(sae).__name__} lacks them.")
    config = getattr(sae, "cfg", None)
    notes = getattr(config, "metadata", None)
    if getattr(config, "transcode", False) or hasattr(config, "d_out"):
        raise WorkbenchError("This is a transcoder. Give an SAE, which rebuilds its own input.")
    trained_at = getattr(notes, "hook_name", None)
    if not isinstance(site := site or trained_at, str):
        raise WorkbenchError("Name the site that the SAE was trained on, such as 'blocks.6.hook_resid_post'.")
    if site_kind(check_sites(model, site)[0]) not in PUBLIC:
        raise WorkbenchError(
            f"An SAE attaches at one of model.sites, not at {site!r}. A block's output is its hook_resid_post, "
            "and an MLP's is its hook_mlp_out."
        )
    if trained_at not in (None, site):
        warnings.warn(f"This SAE was trained on {trained_at}, and is being attached at {site}.", stacklevel=2)
    loaded_with = getattr(notes, "model_from_pretrained_kwargs", None) or {}
    centred = bool(loaded_with.get("center_writing_weights")) and "." not in site_kind(site)
    dictionary = Dictionary(sae, find_site(model, site).shape or (), centred)
    windows = take(text_windows(model, read_text(), _TOKENS // 2), _TOKENS)
    tokens = torch.cat([values for _, values in token_activations(model, windows, [site])]).flatten(1)
    model.dictionaries[site] = dictionary = replace(dictionary, n_features=_count_features(dictionary, tokens, site))
    variance = dictionary.explained_variance(tokens)
    return AttachedSAE(model, f"{site}.{FEATURES}", dictionary.n_features, variance, dictionary)


@torch.no_grad()
def _count_features(dictionary: Dictionary, tokens: torch.Tensor, site: str) -> int:
    sae, width = dictionary.sae, tokens.shape[1]
    wrong = f"{site} has width {width}, but the SAE"
    fix = "Give an SAE that was trained on this model and site."
    if (own := getattr(sae, "d_in", None) or getattr(getattr(sae, "cfg", None), "d_in", width)) != width:
        raise WorkbenchError(f"{wrong} takes width {own}. {fix}")
    try:
        rebuilt = dictionary.decode(features := dictionary.encode(tokens))
    except (RuntimeError, ValueError, AssertionError) as error:
        if is_out_of_memory(error) or isinstance(error, WorkbenchError):
            raise
        raise WorkbenchError(f"{wrong} cannot take that ({error}). {fix}") from error
    if rebuilt.shape != tokens.shape:
        raise WorkbenchError(f"{wrong} decodes to width {rebuilt.shape[1]}. {fix}")
    return features.shape[1]
