"""The model families and Marin's presets. The vocabulary size always comes from the data's tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from marin_assets.fields import check_call, check_choice, check_integers, check_numbers, normalize, reject


@dataclass(frozen=True, kw_only=True)
class Llama3RopeScaling:
    """Slows the long wavelengths of RoPE by `factor`, as Llama 3.1 does."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        check_numbers(self, "factor", "high_freq_factor")
        check_numbers(self, "low_freq_factor", below=self.high_freq_factor)
        check_integers(self, "original_max_position_embeddings")


@dataclass(frozen=True)
class TransformerConfig:
    """What the families share. Each differs from Llama in a few class attributes."""

    has_qkv_bias: ClassVar[bool] = False
    has_qk_norm: ClassVar[bool] = False
    is_gated: ClassVar[bool] = True
    """SwiGLU, or else a plain ReLU MLP."""
    init_scale: ClassVar[float | None] = None
    """Of the linear layers; None for 1/sqrt(fan-in)."""

    max_seq_len: int
    hidden_dim: int
    intermediate_dim: int
    num_heads: int
    num_kv_heads: int
    num_layers: int
    _: KW_ONLY
    head_dim: int | None = None
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: Llama3RopeScaling | None = None
    layer_norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_integers(self, "max_seq_len", "hidden_dim", "intermediate_dim", "num_heads", "num_kv_heads", "num_layers")
        check_integers(self, "head_dim", optional=True)
        check_numbers(self, "rope_theta", "layer_norm_epsilon")
        check_choice(self, "tie_word_embeddings", (False, True))
        if not isinstance(self.rope_scaling, Llama3RopeScaling | None):
            reject("rope_scaling", self.rope_scaling, "None or a Llama3RopeScaling")
        # transformers cannot load a Llama whose width is no multiple of its heads, whatever their size.
        if self.hidden_dim % (self.num_heads * (1 if self.head_dim else 2)) and not (
            self.head_dim and self.has_qk_norm
        ):
            reject("hidden_dim", self.hidden_dim, f"an even multiple of num_heads={self.num_heads}")
        if self.head_size % 2:
            reject("head_dim", self.head_dim, "even")
        if self.num_heads % self.num_kv_heads:
            reject("num_kv_heads", self.num_kv_heads, f"a divisor of num_heads={self.num_heads}")
        if self.head_size * self.num_heads == self.hidden_dim:
            normalize(self, "head_dim", None)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_dim // self.num_heads


@dataclass(frozen=True)
class LlamaConfig(TransformerConfig):
    """Llama 2 and 3, and models of their shape such as SmolLM2."""


@dataclass(frozen=True)
class Qwen2Config(TransformerConfig):
    """A Llama with biases on queries, keys and values."""

    has_qkv_bias = True


@dataclass(frozen=True)
class Qwen3Config(TransformerConfig):
    """A Llama with a norm on each query and key head."""

    has_qk_norm = True


@dataclass(frozen=True)
class GrugConfig(TransformerConfig):
    """Marin's plainest model: a Llama with an ungated ReLU MLP."""

    is_gated = False
    init_scale = 0.02


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(TransformerConfig):
    """DeepSeek-V3's design: latent attention, and routed and shared experts after some dense layers.

    A query or key head has `head_dim` features without a position and `rope_dim` with one.
    """

    num_experts: int
    experts_per_token: int
    expert_dim: int
    kv_rank: int
    rope_dim: int
    query_rank: int | None = None
    value_dim: int | None = None
    num_shared_experts: int = 1
    num_dense_layers: int = 1
    num_groups: int = 1
    groups_per_token: int = 1
    normalize_routing: bool = True
    routed_scale: float = 1.0
    balance_rate: float = 1e-3
    """How far each step moves the routing bias of an expert that had too many or too few tokens."""
    balance_loss_weight: float = 1e-4
    """Of the loss that evens out the experts within each sequence."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers(self, "num_experts", "experts_per_token", "expert_dim", "kv_rank", "rope_dim")
        check_integers(self, "num_shared_experts", "num_groups", "groups_per_token")
        check_integers(self, "query_rank", "value_dim", optional=True)
        check_integers(self, "num_dense_layers", minimum=0)
        check_numbers(self, "routed_scale")
        check_numbers(self, "balance_rate", "balance_loss_weight", zero=True)
        check_choice(self, "normalize_routing", (False, True))
        group = self.num_experts // self.num_groups
        for name, is_fine, expected in [
            ("num_kv_heads", self.num_kv_heads == self.num_heads, "equal to num_heads with latent attention"),
            ("rope_dim", self.rope_dim % 2 == 0, "even"),
            ("rope_scaling", self.rope_scaling is None, "None with latent attention"),
            ("num_dense_layers", self.num_dense_layers <= self.num_layers, "at most num_layers"),
            ("num_experts", group >= 2 and group * self.num_groups == self.num_experts, "2 or more for each group"),
            ("groups_per_token", self.groups_per_token <= self.num_groups, "at most num_groups"),
            ("experts_per_token", self.experts_per_token <= group * self.groups_per_token, "at most those in reach"),
        ]:
            if not is_fine:
                reject(name, getattr(self, name), expected)
        if self.value_dim == self.head_size:
            normalize(self, "value_dim", None)

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_size


@dataclass(frozen=True)
class CustomModel:
    """The user's own Equinox module, made by `build(vocab_size, key, **arguments)`.

    It is called with tokens and document numbers, both `[batch, seq]`. If it has a `head` of shape `[vocab, width]` it
    returns hidden states, and gets the chunked loss; otherwise it returns logits.
    """

    build: Callable[..., Any]
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_call(self, positional=2)


ModelConfig = TransformerConfig | CustomModel

llama_nano = LlamaConfig(512, 32, 128, num_heads=2, num_kv_heads=2, num_layers=2)
llama_30m = LlamaConfig(1024, 128, 448, num_heads=2, num_kv_heads=2, num_layers=4)
llama_75m = LlamaConfig(1024, 256, 896, num_heads=4, num_kv_heads=4, num_layers=8)
llama_150m = LlamaConfig(1024, 512, 1792, num_heads=8, num_kv_heads=8, num_layers=6)
llama_300m = LlamaConfig(1024, 768, 2688, num_heads=12, num_kv_heads=12, num_layers=12)
llama_1b = LlamaConfig(2048, 2048, 8192, num_heads=16, num_kv_heads=16, num_layers=24)
llama_8b = LlamaConfig(4096, 4096, 14336, num_heads=32, num_kv_heads=8, num_layers=32, rope_theta=500_000)
grug_30m = GrugConfig(1024, 128, 448, num_heads=2, num_kv_heads=2, num_layers=4)
