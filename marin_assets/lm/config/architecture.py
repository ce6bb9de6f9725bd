"""The parts that a transformer is made of. A family says which it has; nothing else asks which family it is."""

from dataclasses import dataclass
from typing import Literal

from marin_assets.lm.config.rope_scaling import RopeScaling


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None


@dataclass(frozen=True)
class AttentionKind:
    """What may differ between layers whose weights have the same shapes."""

    rope: Rope | None
    """None in a model that learns its positions."""
    sliding_window: int | None = None
    """How many keys a query sees, its own included."""


@dataclass(frozen=True, kw_only=True)
class Latents:
    """Latent attention: keys and values come from one narrow vector for each token."""

    kv_rank: int
    query_rank: int | None
    rope_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A mixture of experts in the place of the MLP."""

    layers: tuple[int, ...]
    experts: int
    experts_per_token: int
    expert_size: int
    shared_size: int = 0
    scoring: Literal["sigmoid", "softmax"]
    groups: int = 1
    groups_per_token: int = 1
    normalizes: bool
    scale: float = 1.0
    bias_rate: float | None = None
    """How far a step moves each expert's routing bias. None if there is no bias."""
    loss_weight: float


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's."""

    attention: tuple[AttentionKind, ...]
    """Of each layer."""
    norm: Literal["rms", "layer"] = "rms"
    gain_offset: float = 0.0
    """A norm's gain is this plus its weight."""
    norms_inputs: bool = True
    norms_outputs: bool = False
    """Whether attention and the MLP each have a norm before them, and one after them inside the residual branch."""
    qk_norm: Literal["each head", "all heads"] | None = None
    biases: tuple[str, ...] = ()
    """The linear layers that have one."""
    activation: Literal["silu", "relu", "gelu_tanh"] = "silu"
    is_gated: bool = True
    learns_positions: bool = False
    embedding_multiplier: float = 1.0
    score_multiplier: float = 1.0
    """On top of one over the square root of the head's size."""
    init_scale: float | None = None
    """Of the linear layers; None for 1/sqrt(fan-in)."""
    latents: Latents | None = None
    routing: Routing | None = None

    @property
    def stack_of_layer(self) -> list[str]:
        """Layers with the same weights are stored together, along a leading axis."""
        sparse = self.routing.layers if self.routing else ()
        return ["sparse" if layer in sparse else "dense" for layer in range(len(self.attention))]

    def layers_in(self, stack: str) -> list[int]:
        return [layer for layer, name in enumerate(self.stack_of_layer) if name == stack]
