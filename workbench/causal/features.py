"""`wb.attach_sae`: the features of a sparse autoencoder (SAE) become units of the model."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from workbench.cases.text import read_text
from workbench.causal.activations import token_activations
from workbench.causal.units import Feature, check_units
from workbench.measure.windows import take, text_windows
from workbench.model.dictionary import Dictionary
from workbench.model.model import Model, check_model
from workbench.model.sites import check_sites, find_site, site_kind, site_layer, under_features
from workbench.model.structure import Kind
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import is_out_of_memory

_TOKENS = 256  # of the starter corpus, on which the reconstruction is measured


@dataclass(frozen=True, eq=False)
class AttachedSAE:
    """An SAE on a model. `attached[i]` is feature i, and as a `with` block it detaches the SAE at the end.

    Attributes:
        site: The site of its features, for `model.record` and `wb.activations`.
        n_features: How many features it has.
        explained_variance: On ordinary text. Near or below 0 suggests the wrong site.
        detach: Takes it off the model.
    """

    model: Model = field(repr=False)
    site: str
    n_features: int
    explained_variance: float
    _dictionary: Dictionary = field(repr=False)

    def __getitem__(self, index: int) -> Feature:
        feature = Feature(layer=site_layer(self.site) or 0, index=index, at=under_features(site_kind(self.site)))
        check_units(self.model, feature)
        return feature

    def detach(self) -> None:
        site = under_features(self.site)
        if self.model.dictionaries.get(site) is self._dictionary:  # another may have taken its place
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
    """Make the features of a sparse autoencoder (SAE) units of the model, and return the `AttachedSAE`. It replaces any
    that was at the site, and the model's output does not change.

        features = wb.attach_sae(model, sae, "blocks.6.hook_resid_pre")
        wb.attribute(model, cases, units="features")

    `sae` is from SAELens or sparsify, or is any object with `encode` and `decode`. One from SAELens knows its site.

    sparsify's `layers.6` is `blocks.6.hook_resid_post`, and `layers.6.mlp` is `blocks.6.hook_mlp_out` unless the model
    norms or scales that output. Features are held densely, at about 16 bytes × features × tokens in a pass.
    """
    check_model(model)
    _check_sae(sae)
    metadata = getattr(getattr(sae, "cfg", None), "metadata", None)  # SAELens's
    trained_at = getattr(metadata, "hook_name", None)
    site = _check_site(model, site or trained_at)
    if trained_at not in (None, site):
        warnings.warn(f"This SAE was trained on {trained_at}, and is being attached at {site}.", stacklevel=2)

    loaded_with = getattr(metadata, "model_from_pretrained_kwargs", None) or {}
    is_on_stream = "." not in site_kind(site)  # the kinds inside attention and the MLP start with "attn." or "mlp."
    centred = is_on_stream and bool(loaded_with.get("center_writing_weights"))
    dictionary = Dictionary(sae, shape=find_site(model, site).shape or (), centred=centred)

    windows = take(text_windows(model, read_text(), _TOKENS // 2), _TOKENS)
    tokens = torch.cat([values for _, values in token_activations(model, windows, [site])]).flatten(1)
    dictionary = replace(dictionary, n_features=_count_features(dictionary, tokens, site))
    model.dictionaries[site] = dictionary
    return AttachedSAE(
        model=model,
        site=f"{site}.{Kind.FEATURES}",
        n_features=dictionary.n_features,
        explained_variance=dictionary.explained_variance(tokens),
        _dictionary=dictionary,
    )


def _check_sae(sae: Any) -> None:
    if not all(callable(getattr(sae, name, None)) for name in ("encode", "decode")):
        raise WorkbenchError(f"An SAE needs the methods encode and decode, and a {type(sae).__name__} lacks them.")
    config = getattr(sae, "cfg", None)
    if getattr(config, "transcode", False) or hasattr(config, "d_out"):
        raise WorkbenchError("This is a transcoder. Give an SAE, which rebuilds its own input.")


def _check_site(model: Model, site: object) -> str:
    if not isinstance(site, str):
        raise WorkbenchError("Name the site that the SAE was trained on, such as 'blocks.6.hook_resid_post'.")
    check_sites(model, site)
    kind = site_kind(site)
    if kind == Kind.EMBED:
        raise WorkbenchError(
            f"An SAE cannot attach at {site!r}, which belongs to no layer. The stream that enters the first layer is "
            "blocks.0.hook_resid_pre."
        )
    if kind == Kind.PATTERN:
        raise WorkbenchError(
            f"An SAE cannot attach at {site!r}, whose width depends on the prompt's length. The heads' output is "
            f"{Kind.HEADS}."
        )
    if under_features(site) != site:
        raise WorkbenchError(f"An SAE cannot attach at {site!r}, which holds the features of another one.")
    if kind not in Kind.TRACED:
        raise WorkbenchError(
            f"An SAE attaches at one of model.sites, not at {site!r}. A block's output is its hook_resid_post, "
            "and an MLP's is its hook_mlp_out."
        )
    return site


@torch.no_grad()
def _count_features(dictionary: Dictionary, tokens: torch.Tensor, site: str) -> int:
    """Runs the SAE on some [token, width] activations, and fails if it does not fit them."""
    width = tokens.shape[1]

    def misfit(reason: str) -> WorkbenchError:
        return WorkbenchError(
            f"{site} has width {width}, but the SAE {reason}. Give an SAE that was trained on this model and site."
        )

    config = getattr(dictionary.sae, "cfg", None)
    stated_width = getattr(dictionary.sae, "d_in", None) or getattr(config, "d_in", width)
    if stated_width != width:
        raise misfit(f"takes width {stated_width}")
    try:
        features = dictionary.encode(tokens)
        rebuilt = dictionary.decode(features)
    except (RuntimeError, ValueError, AssertionError) as error:
        if is_out_of_memory(error) or isinstance(error, WorkbenchError):
            raise
        raise misfit(f"cannot take that ({error})") from error
    if rebuilt.shape != tokens.shape:
        raise misfit(f"decodes to width {rebuilt.shape[1]}")
    return features.shape[1]
