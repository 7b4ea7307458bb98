"""What is known about a model's forward pass: where its sites are, and which shortcuts are exact on it.

`core/discovery.py` proposes this from a traced pass, and `loading/checks.py` keeps what holds.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from workbench.support.errors import WorkbenchError

RESID_PRE, RESID_MID, RESID_POST = "hook_resid_pre", "hook_resid_mid", "hook_resid_post"
HEADS, ATTN_OUT = "attn.hook_z", "hook_attn_out"
NEURONS, MLP_OUT = "mlp.hook_post", "hook_mlp_out"
ROUTER, EXPERTS, SHARED = "mlp.hook_router", "mlp.hook_expert_weights", "mlp.shared.hook_post"
# The kinds of site that users can name, in the order in which they run.
PUBLIC = (RESID_PRE, HEADS, ATTN_OUT, RESID_MID, ROUTER, EXPERTS, NEURONS, SHARED, MLP_OUT, RESID_POST)

SCORING, HOOKS = "scoring", "hooks"
BATCHING, PACKING, DECODING = "batching", "prefix sharing", "prefix sharing in generation"

# Where a module holds a site's tensor. Other modules read a "shared input" too, so an edit of it must go in place. The
# last five exist only inside the module's forward pass; see `core/points.py`.
Side = Literal["input", "shared input", "output", "pattern", "router", "weights", "neurons", "features"]


class Place(NamedTuple):
    """A site, by its module's path, which stays true when an adapter wraps the module."""

    path: str
    side: Side
    shape: tuple[int, ...]  # after [batch, position]
    scale: float = 1.0  # the model multiplies the tensor by this before it adds it to the stream
    overwritten: bool = False  # the model later changes the tensor in place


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
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class Layer(NamedTuple):
    """How many units a layer has. In a layer of experts, `neurons` counts those of all its experts."""

    heads: int
    neurons: int
    experts: int


@dataclass
class Structure:
    entry: str = ""  # the innermost module that takes the token ids
    blocks: list[str] = field(default_factory=list)
    places: list[dict[str, Place]] = field(default_factory=list)  # by layer and kind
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
    def layers(self) -> list[Layer]:
        kinds = (HEADS, NEURONS, EXPERTS)
        return [Layer(*(own[kind].shape[0] if kind in own else 0 for kind in kinds)) for own in self.places]

    def drop(self, layer: int, kind: str, reason: str) -> None:
        if self.places[layer].pop(kind, None):
            self.missing[layer, kind] = reason

    def require(self, ability: str, name: str) -> None:
        if ability in self.off:
            works = "Generation works" if SCORING in self.off else "Scoring, generation and perplexity work"
            raise WorkbenchError(
                f"This needs {ability}, which {name} cannot have: {self.off[ability]}. {works}, as do recording and "
                "editing by module path. Print the model to see what else does."
            )
