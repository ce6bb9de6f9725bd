"""Which weights a transformer has. The model is made from these tables, and the estimates count them.

The paths are a stored format. So is the order of the matrices, in which they draw their random numbers.
"""

from marin_assets.lm.config.models import TransformerConfig

Shapes = dict[str, tuple[int, ...]]


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{path}": shape for path, shape in shapes.items()}


def _with_biases(config: TransformerConfig, shapes: Shapes) -> Shapes:
    return shapes | {f"{name}_bias": shapes[name][-1:] for name in shapes if name in config.architecture.biases}


def _norms(config: TransformerConfig, *names: str) -> Shapes:
    suffixes = ("", "_bias") if config.architecture.norm == "layer" else ("",)
    return {name + suffix: (config.hidden_dim,) for name in names for suffix in suffixes}


def _attention(config: TransformerConfig) -> Shapes:
    width, size, qk_norm = config.hidden_dim, config.head_size, config.architecture.qk_norm
    queries, keys = config.num_heads * size, config.num_kv_heads * size
    shapes: Shapes = {"query": (width, queries), "key": (width, keys), "value": (width, keys)}
    shapes["output"] = (queries, width)
    if qk_norm == "each head":
        shapes |= {"query_norm": (size,), "key_norm": (size,)}
    elif qk_norm == "all heads":
        shapes |= {"query_norm": (queries,), "key_norm": (keys,)}
    return _with_biases(config, shapes)


def _latent_attention(config: TransformerConfig) -> Shapes:
    latents, width, heads = config.architecture.latents, config.hidden_dim, config.num_heads
    assert latents is not None
    rank = latents.query_rank
    narrow_queries: Shapes = {"query_down": (width, rank), "query_down_norm": (rank,)} if rank else {}
    return narrow_queries | {
        "query_up": (rank or width, heads * (config.head_size + latents.rope_size)),
        "latent_down": (width, latents.kv_rank + latents.rope_size),
        "latent_norm": (latents.kv_rank,),
        "latent_up": (latents.kv_rank, heads * (config.head_size + latents.value_size)),
        "output": (heads * latents.value_size, width),
    }


def _mlp(config: TransformerConfig, size: int, *copies: int) -> Shapes:
    inward: Shapes = dict.fromkeys(
        ("gate", "up") if config.architecture.is_gated else ("up",), (*copies, config.hidden_dim, size)
    )
    return _with_biases(config, inward | {"down": (*copies, size, config.hidden_dim)})


def _experts(config: TransformerConfig) -> Shapes:
    routing = config.architecture.routing
    assert routing is not None
    shapes: Shapes = {"router": (config.hidden_dim, routing.experts)}
    shapes |= {} if routing.bias_rate is None else {"router_bias": (routing.experts,)}
    shapes |= _under("routed", _mlp(config, routing.expert_size, routing.experts))
    return shapes | (_under("shared", _mlp(config, routing.shared_size)) if routing.shared_size else {})


def layer_shapes(config: TransformerConfig, stack: str) -> Shapes:
    """Of one layer of the stack `dense` or `sparse`."""
    architecture = config.architecture
    return (
        (_norms(config, "attention_norm", "mlp_norm") if architecture.norms_inputs else {})
        | (_norms(config, "attention_output_norm", "mlp_output_norm") if architecture.norms_outputs else {})
        | _under("attention", _latent_attention(config) if architecture.latents else _attention(config))
        | _under("mlp", _experts(config) if stack == "sparse" else _mlp(config, config.intermediate_dim))
    )


def outer_shapes(config: TransformerConfig, vocab_size: int) -> Shapes:
    """Of the weights outside the layers."""
    shapes: Shapes = {"embedding": (vocab_size, config.hidden_dim)}
    if not config.tie_word_embeddings:
        shapes["head"] = (vocab_size, config.hidden_dim)
    if config.architecture.learns_positions:
        shapes["position_embedding"] = (config.max_seq_len, config.hidden_dim)
    return shapes | _norms(config, "final_norm")


def weight_shapes(config: TransformerConfig, vocab_size: int) -> Shapes:
    """Of every weight by its path, such as `dense.mlp.up`. A stack's weights have its layers on their first axis."""
    shapes, stacks = outer_shapes(config, vocab_size), config.architecture.stack_of_layer
    for stack in sorted(set(stacks)):
        layer = layer_shapes(config, stack)
        shapes |= _under(stack, {path: (stacks.count(stack), *shape) for path, shape in layer.items()})
    return shapes
