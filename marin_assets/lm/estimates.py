"""Parameters, FLOPs and memory, from a config alone."""

import math
from dataclasses import dataclass

from marin_assets.lm.config.models import DeepSeekConfig, TransformerConfig
from marin_assets.training.config import TrainingSettings


def loss_chunk_tokens(platform: str, vocab_size: int) -> int:
    """A CPU is fastest while a chunk's logits are near its cache. An accelerator wants about 512 MB of them."""
    return 256 if platform == "cpu" else min(max(1 << int(math.log2((1 << 27) / vocab_size)), 256), 8192)


def _attention_weights(model: TransformerConfig) -> int:
    width, heads, size = model.hidden_dim, model.num_heads, model.head_size
    if not isinstance(model, DeepSeekConfig):
        return 2 * width * size * (heads + model.num_kv_heads)
    queries = heads * (size + model.rope_dim)
    query = (width + queries) * model.query_rank if model.query_rank else width * queries
    latent = width * (model.kv_rank + model.rope_dim) + model.kv_rank * heads * (size + model.value_size)
    return query + latent + heads * model.value_size * width


def _mlp_weights(model: TransformerConfig, *, active: bool) -> int:
    """Of all layers. A token passes through only the active ones."""
    per_unit = model.hidden_dim * (3 if model.is_gated else 2)
    if not isinstance(model, DeepSeekConfig):
        return model.num_layers * per_unit * model.intermediate_dim
    experts = model.num_shared_experts + (model.experts_per_token if active else model.num_experts)
    sparse = per_unit * model.expert_dim * experts + model.hidden_dim * model.num_experts
    dense = model.num_dense_layers
    return dense * per_unit * model.intermediate_dim + (model.num_layers - dense) * sparse


def count_parameters(model: TransformerConfig, vocab_size: int) -> int:
    vectors = 2 * model.hidden_dim + model.has_qk_norm * 2 * model.head_size
    vectors += model.has_qkv_bias * model.head_size * (model.num_heads + 2 * model.num_kv_heads)
    total = _mlp_weights(model, active=False) + model.hidden_dim
    if isinstance(model, DeepSeekConfig):
        vectors += model.kv_rank + (model.query_rank or 0)
        total += (model.num_layers - model.num_dense_layers) * model.num_experts
    total += model.num_layers * (_attention_weights(model) + vectors)
    return total + vocab_size * model.hidden_dim * (1 if model.tie_word_embeddings else 2)


def training_flops_per_token(model: TransformerConfig, vocab_size: int, seq_len: int) -> int:
    """Three times the forward pass, as Marin counts it: with the whole attention square, although half is masked."""
    sizes = 2 * model.head_size
    if isinstance(model, DeepSeekConfig):
        sizes = model.head_size + model.rope_dim + model.value_size
    attention = 2 * _attention_weights(model) + seq_len * model.num_heads * (2 * sizes + 3)
    return 3 * (model.num_layers * attention + 2 * _mlp_weights(model, active=True) + 2 * model.hidden_dim * vocab_size)


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    state: int
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.activations


def estimate_memory(
    settings: TrainingSettings,
    model: TransformerConfig,
    vocab_size: int,
    *,
    platform: str,
    mesh_shape: tuple[int, ...],
    remat: bool,
) -> Memory:
    """A rough figure: the compiler decides what really lives at the same time."""
    *_, fsdp, tensor = mesh_shape
    shards = math.prod(mesh_shape) // tensor
    rows = settings.rows_per_pass(platform, shards)
    # Weights, two moments and the gradient, in f32, and a second gradient while microbatches add up.
    copies = 4 if rows == settings.batch_size else 5
    state = 4 * copies * count_parameters(model, vocab_size) // (fsdp * tensor)

    size, tokens = 4 if settings.precision == "f32" else 2, rows // shards * settings.seq_len
    heads = model.head_size * (2 * model.num_heads + 2 * model.num_kv_heads)
    mlp = _mlp_weights(model, active=True) // (model.num_layers * model.hidden_dim)
    layer = size * (6 * model.hidden_dim + (2 * heads + 2 * mlp) // tensor)
    if platform == "cpu" or (platform == "gpu" and settings.precision == "f32"):
        layer += 6 * model.num_heads * settings.seq_len // tensor  # Without a fused kernel, the scores are kept.
    layers = model.num_layers * size * model.hidden_dim + 2 * layer if remat else (model.num_layers + 1) * layer
    vocab = vocab_size // tensor
    head = vocab * (8 * min(loss_chunk_tokens(platform, vocab), tokens) + (4 + size) * model.hidden_dim)
    return Memory(state, tokens * layers + head)
