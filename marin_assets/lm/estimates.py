"""Parameters, FLOPs and memory, from a config alone."""

import math

from marin_assets.lm.config.models import DeepSeekConfig, TransformerConfig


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


def mlp_weights(model: TransformerConfig, *, active: bool) -> int:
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
    total = mlp_weights(model, active=False) + model.hidden_dim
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
    return 3 * (model.num_layers * attention + 2 * mlp_weights(model, active=True) + 2 * model.hidden_dim * vocab_size)
