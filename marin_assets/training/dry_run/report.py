"""What the compiler says of a run's programs."""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax

from marin_assets.inference import kv_cache
from marin_assets.inference.decoding import token_shapes
from marin_assets.inference.placement import generation_runtime, moved
from marin_assets.inference.sampling import rows_at_once
from marin_assets.lm.any_model import with_shardings
from marin_assets.lm.compiler_options import compile_step
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime
from marin_assets.training.dry_run.collectives import find_collectives
from marin_assets.training.step import Trainer


class Report(NamedTuple):
    memory: int
    """The most bytes that a chip holds."""
    traffic: dict[str, int]
    """The bytes of each kind of collective."""
    cross_host: int
    program: str


def report_step(trainer: Trainer) -> Report:
    """For the run's largest batch."""
    runtime, rows = trainer.runtime, max(trainer.config.batch_sizes)
    trainer = trainer.with_batch_size(rows)
    compiled = compile_step(trainer.lower(trainer.state_shapes()), runtime)
    return _report(compiled, runtime, rows // trainer.microbatch_rows)


def report_token(model: Transformer, runtime: Runtime, rows: int, length: int) -> Report:
    """For one more token of `rows` sequences of that length, or of as many as are generated at once.

    The memory is what it takes beside the `model`: the copy that generates, and the cache or what makes the copy.
    """
    target, making = generation_runtime(model, runtime), 0
    if target is not runtime:
        moving = runtime.lower(moved, model, runtime, target)
        making = _memory(runtime.compile(moving)) - held_bytes(model)
        model = with_shardings(moving.out_info, target.weight_shardings(moving.out_info, by_name=True))
    shapes = token_shapes(model, target, min(rows, rows_at_once(model, length, target)), length)
    report = _report(target.compile(target.lower(kv_cache.advance, model, *shapes, target)), target)
    return report._replace(memory=max(report.memory - held_bytes(model) * (target is runtime), making))


def held_bytes(shapes: Any) -> int:
    """On each device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _memory(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return arrays + sizes.temp_size_in_bytes


def _report(compiled: Any, runtime: Runtime, microbatches: int = 1) -> Report:
    hosts = [device.process_index for device in runtime.mesh.devices.flat]
    found, traffic = find_collectives(program := compiled.as_text(), hosts, microbatches), Counter[str]()
    for each in found:
        traffic[each.kind] += each.size
    return Report(_memory(compiled), dict(traffic), sum(each.size for each in found if each.crosses_hosts), program)
