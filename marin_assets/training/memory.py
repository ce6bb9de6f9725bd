"""How much memory a training step takes, from configs alone. The factors are fitted to what XLA compiles for GPUs."""

import math
from dataclasses import dataclass

from marin_assets.accelerators import Hardware
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.config.weight_shapes import layer_shapes, weight_shapes
from marin_assets.lm.estimates import (
    GENERATION_CACHE_BYTES,
    active_weights,
    count_parameters,
    generation_shards,
    head_sizes,
    loss_chunk_tokens,
)
from marin_assets.lm.lora_config import count_adapter_parameters
from marin_assets.training.config import TrainerConfig
from marin_assets.training.freezing import unfrozen
from marin_assets.training.optimizer_config import MuonConfig
from marin_assets.training.parallelism import Parallelism


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    state: int
    """What does not shrink with the microbatch: weights, gradients and the optimizer's state."""
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.activations


def estimate_memory(config: TrainerConfig, hardware: Hardware, choice: Parallelism) -> Memory:
    """The peak comes in the output head, in the backward pass through the layers, or while the model generates."""
    (mesh, remat), model, platform = choice, config.model, hardware.platform
    assert isinstance(model, TransformerConfig)
    rows, size = config.microbatch_rows(platform, mesh.batch_shards), 4 if config.precision == "f32" else 2
    tokens = rows // mesh.batch_shards * config.sequences_per_row * config.seq_len // mesh.sequence
    held, gradient = _state_bytes(config, model, mesh)
    # Microbatches add up their gradients in another copy.
    state = held + gradient * (1 + (rows < max(config.batch_sizes) or config.adds_up_passes))

    kept, working = _layer_entries(config, model, mesh, platform)
    saved = tokens * size * model.num_layers * (model.hidden_dim if remat else kept)
    vocab = config.vocab_size // mesh.tensor
    table = vocab * model.hidden_dim
    head = 6 * vocab * min(loss_chunk_tokens(platform, vocab), tokens) + (size + 4 * (not config.lora)) * table
    layers = tokens * size * working + size * _gathered_entries(model, mesh, table)
    peak = saved + max(head + 12 * tokens * model.hidden_dim - gradient, layers)
    if config.generates and platform != "cpu":
        shards = generation_shards(model, config.vocab_size, config.precision, hardware)
        copy = size * MeshShape(tensor=shards).entries_held(weight_shapes(model, config.vocab_size))
        copy *= hardware.devices > 1 or bool(config.lora)
        peak = max(peak, held + copy + 2 * GENERATION_CACHE_BYTES - state)
    return Memory(state, peak)


def _state_bytes(config: TrainerConfig, model: TransformerConfig, mesh: MeshShape) -> tuple[int, int]:
    """Of all that lasts from step to step, and of one gradient. An adapter is not split."""
    shapes = weight_shapes(model, config.vocab_size)
    trained = {} if config.lora else {path: shapes[path] for path in unfrozen(shapes, config.freeze)}
    own = count_adapter_parameters(model, config.lora) if config.lora else mesh.entries_held(trained)
    moments = 2 * own
    if isinstance(config.optimizer, MuonConfig):  # It keeps one for the layers, and two for the embedding and the head.
        moments = own + mesh.entries_held({path: trained[path] for path in trained.keys() & {"embedding", "head"}})
    weights = mesh.entries_held(shapes)
    weights += weights * config.frozen_parameters // count_parameters(model, config.vocab_size)
    return 4 * (weights + moments + own * (bool(config.lora) + bool(config.ema_decay))), 4 * own


def _layer_entries(config: TrainerConfig, model: TransformerConfig, mesh: MeshShape, platform: str) -> tuple[int, int]:
    """For each token: the numbers that a layer keeps without `remat`, and those that its backward pass works on."""
    width, routing = model.hidden_dim, model.architecture.routing
    heads = sum(head_sizes(model)) * (model.num_heads + model.num_kv_heads) // mesh.tensor
    mlp = active_weights(model, "mlp") // (model.num_layers * width * (2 + model.architecture.is_gated) * mesh.tensor)
    inner = mlp * (1 + model.architecture.is_gated)
    if platform == "cpu":  # It keeps everything, with the attention scores.
        kept = 6 * width + 2 * heads + 3 * inner + 3 * model.num_heads * config.seq_len // (2 * mesh.tensor)
        return kept, kept
    # A token is copied for each of its experts. With experts split over devices, there is room for twice as many.
    room = 2 if mesh.expert > 1 else 1
    copies = routing.experts_per_token * width * room if routing else 0
    inner *= room
    pooled = 3 * mesh.expert * width if mesh.expert > 1 else 0
    return 2 * width + heads + inner + copies, 4 * width + 3 * heads + 5 * inner // 2 + 3 * copies + pooled


def _gathered_entries(model: TransformerConfig, mesh: MeshShape, table: int) -> int:
    """Whole weights, and their gradients, on their way between devices: of a few layers, and of the head."""
    if mesh.weight_shards == mesh.tensor:
        return 0
    largest = max(
        sum(
            math.prod(shape) // (mesh.expert if ".routed." in path else 1)
            for path, shape in layer_shapes(model, stack).items()
        )
        for stack in set(model.architecture.stack_of_layer)
    )
    return 4 * largest // mesh.tensor + table
