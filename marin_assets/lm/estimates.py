"""Parameters and FLOPs, from a config alone."""

import math
from collections.abc import Iterable

from marin_assets.accelerators import Hardware
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.config.weight_shapes import layer_shapes, weight_shapes

GENERATION_CACHE_BYTES = 2 << 30
"""What the keys and values of a batch may fill on each device. The cache's size is rounded up from that."""


def loss_chunk_tokens(platform: str, vocab_size: int) -> int:
    """A CPU is fastest while a chunk's logits are near its cache. An accelerator wants about 512 MB of them."""
    return 256 if platform == "cpu" else min(max(1 << int(math.log2((1 << 27) / vocab_size)), 256), 8192)


def count_parameters(model: TransformerConfig, vocab_size: int) -> int:
    return sum(map(math.prod, weight_shapes(model, vocab_size).values()))


def frozen_parameters(models: Iterable[tuple[ModelConfig, int]]) -> int:
    """Of models with their vocabularies' sizes. A user's own cannot be counted from its config."""
    return sum(count_parameters(model, size) for model, size in models if isinstance(model, TransformerConfig))


def head_sizes(model: TransformerConfig) -> tuple[int, int]:
    """The features of a query or key head, and of a value head."""
    latents = model.architecture.latents
    return (model.head_size + latents.rope_size, latents.value_size) if latents else (model.head_size, model.head_size)


def active_weights(model: TransformerConfig, part: str) -> int:
    """The entries of the matrices of `attention` or `mlp` that a token passes through, over all layers."""
    architecture = model.architecture
    chosen = architecture.routing.experts_per_token if architecture.routing else 1
    return sum(
        len(architecture.layers_in(stack)) * math.prod(shape[-2:]) * (chosen if ".routed." in path else 1)
        for stack in set(architecture.stack_of_layer)
        for path, shape in layer_shapes(model, stack).items()
        if path.startswith(part + ".") and len(shape) > 1
    )


def training_flops_per_token(model: TransformerConfig, vocab_size: int, seq_len: int) -> int:
    """Three times the forward pass, as Marin counts it: with the whole attention square, although half is masked."""
    keys = sum(min(kind.sliding_window or seq_len, seq_len) for kind in model.architecture.attention)
    matrices = active_weights(model, "attention") + active_weights(model, "mlp") + model.hidden_dim * vocab_size
    return 3 * (2 * matrices + keys * model.num_heads * (2 * sum(head_sizes(model)) + 3))


def generation_shards(model: TransformerConfig, vocab_size: int, precision: str, hardware: Hardware) -> int:
    """The devices that share one copy of the weights while it generates.

    They are few, since each layer makes them wait for each other. Leaving a host takes greater need.
    """
    size = count_parameters(model, vocab_size) * (4 if precision == "f32" else 2)

    def is_enough(shards: int) -> bool:
        share = 1 / 8 if shards < hardware.neighbours and model.num_kv_heads % (2 * shards) == 0 else 1 / 3
        return size / shards <= share * (hardware.memory or math.inf)

    # A matrix that they do not divide would stay whole. A group lies within a host, or has whole hosts.
    most = math.gcd(hardware.devices, model.num_heads * head_sizes(model)[1], model.intermediate_dim)
    counts = [count for count in range(1, most + 1) if most % count == 0]
    counts = [count for count in counts if math.gcd(count, hardware.neighbours) in (count, hardware.neighbours)]
    return next(filter(is_enough, counts), counts[-1])
