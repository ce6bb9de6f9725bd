"""A model with its tokenizer: text in, text out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.model_files import ModelFiles, ModelSize
from marin_assets.inference.packing import Scored
from marin_assets.inference.sampling import Continuation, generate
from marin_assets.inference.scoring import score
from marin_assets.lm.any_model import Model, model_shapes
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.config.models import CustomModel
from marin_assets.lm.cpu.build import with_kernels
from marin_assets.lm.devices import describe_hardware
from marin_assets.lm.hf.config import from_hf_config
from marin_assets.lm.hf.weights import load_weights, stored_in_bf16
from marin_assets.lm.kernel_choice import choose_experts
from marin_assets.lm.narrow import kernel_weights, narrowed
from marin_assets.lm.sharding import Runtime, make_mesh

OnProgress = Callable[[int, int], None]

_WEIGHT_SHARE = 1 / 3
"""Of a chip's memory. Generation needs room for a copy of the weights, and for its cache."""


def inference_runtime(devices: Sequence[Any], slices: int, precision: str, size: ModelSize | None = None) -> Runtime:
    """All devices split the batch. Weights are split within a host or slice if a model of that `size` fits there."""
    if devices[0].platform == "cpu" and jax.process_count() == 1:
        devices = devices[:1]
    hardware = describe_hardware(devices, slices)
    fsdp = len(devices) // slices
    if size and hardware.platform != "cpu":  # Only a number of devices that divides the width can split the weights.
        near = math.gcd(hardware.neighbours, size.width)
        fits = 4 * size.parameters / near <= _WEIGHT_SHARE * (hardware.memory or 0)
        fsdp = near if fits else math.gcd(fsdp, size.width)
    mesh = make_mesh(MeshShape(slices, len(devices) // slices // fsdp, fsdp), devices)
    return Runtime(mesh, hardware.platform, precision, hardware=hardware)


class Completion(NamedTuple):
    text: str
    finish: str
    """`stop` at an end token or a stop string, and `length` at `max_tokens`."""
    tokens: int


@dataclass(frozen=True)
class LanguageModel:
    weights: Model
    runtime: Runtime
    window: int
    """The most tokens that it sees at once."""
    known_tokenizer: Tokenizer | None = None

    @classmethod
    def load(
        cls,
        files: ModelFiles,
        runtime: Runtime,
        architecture: CustomModel | None = None,
        seq_len: int | None = None,
        *,
        with_tokenizer: bool = True,
        generates: bool = False,
    ) -> "LanguageModel":
        """Say if it mainly `generates`: on a CPU, that is as fast as the weights can be read, so they stay narrow."""
        stored, tokenizer = files.config(), files.tokenizer() if with_tokenizer else None
        longest = seq_len if architecture and seq_len else files.window()
        config = architecture or from_hf_config(stored, files.label)
        if seq_len and seq_len > longest:
            raise MarinError(f"seq_len={seq_len} is more than the {longest:,} tokens that {files.label} can see")
        shapes = model_shapes(config, stored["vocab_size"], runtime)
        runtime = choose_experts(runtime, [config])[0] if runtime.experts == "xla" else runtime
        runtime = with_kernels(runtime, config) if generates else runtime
        if generates and runtime.kernels:
            exact = stored_in_bf16(shapes, files.locate, files.label)
            shapes = narrowed(shapes, exact & kernel_weights(shapes, with_tables=True))
        return cls(load_weights(shapes, files.locate, files.label), runtime, seq_len or longest, tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.known_tokenizer is not None
        return self.known_tokenizer

    def end_ids(self, stops: Sequence[str]) -> set[int]:
        """The tokens that end a text. Decoding leaves special tokens out, so they are looked for by their ids."""
        return self.tokenizer.stop_ids | {id_ for text, id_ in self.tokenizer.special_tokens.items() if text in stops}

    def complete(
        self,
        prompts: Sequence[list[int]],
        settings: SamplingSettings,
        first_number: int = 0,
        on_progress: OnProgress = lambda done, total: None,
    ) -> list[Completion]:
        rows = self.continuations(prompts, settings, first_number, on_progress=on_progress)
        return [self.completion(row, settings.stop) for row in rows]

    def continuations(
        self, prompts: Sequence[list[int]], settings: SamplingSettings, first_number: int, **options: Any
    ) -> list[Continuation]:
        """The sampled tokens, with the one that ended each text. `options` are those of `sampling.generate`."""
        # A character takes at most four tokens. The others in front keep a leading space from being dropped.
        tail = 4 * max(map(len, settings.stop), default=0) + 4
        end_ids = self.end_ids(settings.stop)

        def is_end(tokens: list[int]) -> bool:
            if tokens[-1] in end_ids:
                return True
            text = self.tokenizer.decode(tokens[-tail:]) if settings.stop else ""
            return any(stop in text for stop in settings.stop)

        options |= {"window": self.window, "first_number": first_number, "is_end": is_end}
        return generate(self.weights, prompts, self.runtime, settings, **options)

    def choose(self, prompts: Sequence[list[int]], options: Sequence[list[int]]) -> list[list[float]]:
        """For each prompt, how likely each option is to follow if one of them must."""
        requests = [Scored([*prompt, *option], len(prompt)) for prompt in prompts for option in options]
        scores = np.array([each.log_probability for each in score(self.weights, requests, self.runtime, self.window)])
        chances = np.exp((rows := scores.reshape(len(prompts), -1)) - rows.max(axis=1, keepdims=True))
        return (chances / chances.sum(axis=1, keepdims=True)).tolist()

    def completion(self, row: Continuation, stops: Sequence[str]) -> Completion:
        tokens, decode = [id_ for id_ in row.tokens if id_ not in self.tokenizer.stop_ids], self.tokenizer.decode
        # Decoded together, because some tokenizers drop the space in front of a text's first word.
        text = decode(row.prompt + tokens)[len(decode(row.prompt)) :]
        end = min((text.index(stop) for stop in stops if stop in text), default=None)
        return Completion(text[:end], "stop" if row.has_ended or end is not None else "length", len(row.tokens))
