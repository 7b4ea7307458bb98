"""What is known about a model's forward pass: where its sites are, and which shortcuts are exact on it.

`discovery.py` proposes this from a traced pass, and `checks.py` keeps what holds.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.hooks.hooks import Site
from workbench.support.errors import WorkbenchError


class Kind:
    """The kinds of site, by TransformerLens's names. A site's name is "blocks.<layer>.<kind>"."""

    RESID_PRE = "hook_resid_pre"
    HEADS = "attn.hook_z"
    ATTN_OUT = "hook_attn_out"
    RESID_MID = "hook_resid_mid"
    ROUTER = "mlp.hook_router"
    EXPERTS = "mlp.hook_expert_weights"
    NEURONS = "mlp.hook_post"
    SHARED = "mlp.shared.hook_post"
    MLP_OUT = "hook_mlp_out"
    RESID_POST = "hook_resid_post"
    # Those that a traced pass finds, in the order in which they run.
    TRACED = (RESID_PRE, HEADS, ATTN_OUT, RESID_MID, ROUTER, EXPERTS, NEURONS, SHARED, MLP_OUT, RESID_POST)

    EMBED = "hook_embed"  # it belongs to no block
    PATTERN = "attn.hook_pattern"  # [batch, query, head, key], so that `positions` chooses queries
    FEATURES = "hook_sae_acts_post"  # SAELens's name. It follows that of the site at which the SAE is attached
    INPUT_OF = "input of "  # a module's path follows it
    OUTPUT_OF = "output of "  # a site of neurons follows it, and it is what their module writes

    # These lie around the weights, so they exist only in the families of `families.py`.
    ATTN_IN, MLP_IN = "attn.hook_in", "mlp.hook_in"  # what the projections read: a norm's output, or else the stream
    QKV = ("attn.hook_q", "attn.hook_k", "attn.hook_v")  # as projected, before any norm or rotary embedding
    UP = ("mlp.hook_pre", "mlp.hook_pre_linear")  # the activation function's input; a gated MLP's linear branch
    ATTN_PROJ, DOWN_PROJ = "attn.o.hook_out", "mlp.out.hook_out"  # ATTN_OUT and MLP_OUT, before Gemma's norms on them
    FINAL_NORM = "ln_final.hook_out"  # it belongs to no block
    LINEAR_INPUTS = (ATTN_IN, HEADS, MLP_IN, NEURONS)  # what each group of `Anatomy.linears` reads


# What a model may be unable to do, in the words that printing it uses.
SCORING, HOOKS = "scoring", "hooks"
BATCHING, PACKING, DECODING = "batching", "prefix sharing", "prefix sharing in generation"


class Readers(NamedTuple):
    """The modules through which attention or an MLP reads the stream, and the norm before them if there is one."""

    paths: tuple[str, ...] = ()
    norm: str | None = None


class Wiring(NamedTuple):
    """What lies between a block's sites."""

    pattern: str | None = None  # the module in which attention's probabilities are computed
    attention: Readers = Readers()
    mlp: Readers = Readers()


class Tail(NamedTuple):
    """What a model does to the logits after its output head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits


class Layer(NamedTuple):
    """How many units a layer has. In a layer of experts, `neurons` counts those of all its experts."""

    heads: int
    neurons: int
    experts: int


@dataclass
class Structure:
    """`model.structure`. It names modules by their paths."""

    entry: str = ""  # the innermost module that takes the token ids
    blocks: list[str] = field(default_factory=list)
    sites: list[dict[str, Site]] = field(default_factory=list)  # by layer and kind
    wiring: list[Wiring] = field(default_factory=list)  # by layer
    d_model: int = 0
    by_token: set[str] = field(default_factory=set)  # the linear maps that take each token once
    norms: set[str] = field(default_factory=set)  # the norm layers that run
    readout: list[str] | None = None  # the modules between the last block and the head, if they form a plain chain
    tail: Tail | None = None  # None if the head cannot run apart from the model, whose logits are then its final states
    softcap: float | None = None  # the config's, when the tail was found; people switch it off to study a model
    resumes: bool = False  # whether the stream is all that one block passes to the next
    cached_entries: int = 0  # the keys and values of one token in all layers, if generation shares prefixes
    off: dict[str, str] = field(default_factory=dict)  # the reason for each thing that does not work
    missing: dict[tuple[int, str], str] = field(default_factory=dict)  # and for a site, by layer and kind

    @property
    def batches(self) -> bool:
        return BATCHING not in self.off

    @property
    def packs(self) -> bool:
        return PACKING not in self.off

    @property
    def decodes(self) -> bool:
        return DECODING not in self.off

    @property
    def layers(self) -> list[Layer]:
        layers = []
        for sites in self.sites:
            counts = {kind: site.n_units for kind, site in sites.items()}
            layers.append(Layer(counts.get(Kind.HEADS, 0), counts.get(Kind.NEURONS, 0), counts.get(Kind.EXPERTS, 0)))
        return layers

    def drop(self, layer: int, kind: str, reason: str) -> None:
        """Switches a site off."""
        if self.sites[layer].pop(kind, None):
            self.missing[layer, kind] = reason

    def require(self, ability: str, name: str) -> None:
        """Fails if the model of this name lacks an ability."""
        if ability in self.off:
            works = "Generation works" if SCORING in self.off else "Scoring, generation and perplexity work"
            raise WorkbenchError(
                f"This needs {ability}, which {name} cannot have: {self.off[ability]}. {works}, as do recording and "
                "editing by module path. Print the model to see what else does."
            )
