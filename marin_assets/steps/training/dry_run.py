"""`plan --compile` for one run: its step goes through the real compiler, as shapes."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marin_assets.accelerators import Hardware, parse_tpu
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.recipe import Estimate
from marin_assets.artifacts.graph.resources import ResourceConfig, requested_hardware
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.errors import MarinError, Unavailable
from marin_assets.redaction import redacted_start
from marin_assets.steps.training.estimate import ASSUMED_GPU, Inputs, NotBuilt, gibibytes, too_large, with_known_chip
from marin_assets.steps.training.recipe import Log, Trains
from marin_assets.training.dry_run.devices import absent_gpus, absent_tpus, start_jax_without_devices

if TYPE_CHECKING:
    from marin_assets.training.step import Trainer


def compile_run(recipe: Trains, resources: ResourceConfig, built: Mapping[str, str]) -> Estimate:
    """Its values say whether it `compiles` and `fits`. They are empty if that cannot be known yet."""
    if resources.platform == "cpu":
        return Estimate(lines=("not compiled: it runs on a CPU",))
    start_jax_without_devices()
    lines = [f"compiled for an {ASSUMED_GPU}, since it takes any GPU"] if resources.variant == "auto" else []
    resources = with_known_chip(resources)
    hardware, tpu = requested_hardware(resources), parse_tpu(resources.variant)
    try:
        devices = absent_tpus(tpu, resources.slice_count) if tpu else absent_gpus(hardware)
    except MarinError as error:
        return Estimate({"compiles": None}, warnings=(f"not compiled: {error}",))
    try:
        trainer = shaped_trainer(recipe, Inputs(built, asks_hub=True), devices, hardware, lines.append)
        values, state = _measure(trainer)
    except NotBuilt as reason:
        return Estimate(lines=(f"not compiled: {reason}",))
    except Unavailable as error:
        return Estimate({"compiles": None}, warnings=(f"not compiled: {error}",))
    except Exception as error:  # The user's own model or loss may raise anything.
        cause = redacted_start(describe_error(error), 600)
        if "RESOURCE_EXHAUSTED" in cause:  # The TPU compiler refuses a step that the GPU compiler only warns of.
            return Estimate({"compiles": False, "fits": False}, tuple(lines), (f"it does not fit: {cause}",))
        return Estimate({"compiles": False}, tuple(lines), (f"it does not compile: {cause}",))
    assert hardware.memory is not None
    values["fits"] = values["memory_bytes"] <= hardware.memory
    lines.append(
        f"compiled: a chip holds {gibibytes(values['memory_bytes'])} of its usable {gibibytes(hardware.memory)}, "
        f"and {gibibytes(values['cross_host_bytes'])} a step cross hosts"
    )
    warnings = () if values["fits"] else (too_large(hardware.memory, state, trainer.runtime.remat),)
    return Estimate(values, tuple(lines), warnings)


def shaped_trainer(recipe: Trains, inputs: Inputs, devices: list[Any], hardware: Hardware, say: Log) -> "Trainer":
    """One that makes the run's choices, and has shapes in the place of data."""
    from marin_assets.training.runtime import choose_runtime
    from marin_assets.training.step import Trainer

    def log(text: str) -> None:
        """The devices go by the name that the compiler was given, so they are left out."""
        say(text.partition(", ")[2] + assumption)

    if (planned := recipe.planned_run(inputs)) is None:
        raise NotBuilt(f"its model is known once {recipe.init_from} is built")
    config, assumption = planned
    with_paths = codec.snapshot({"model": config.model, "optimizer": config.optimizer}, "it", inputs.path)
    config = dataclasses.replace(config, **with_paths)
    others = recipe.planned_frozen_models(inputs)
    runtime = choose_runtime(
        config, devices, hardware.slices, log, [each for each, _ in others.values()], None, hardware
    )
    return Trainer(config, recipe.planned_objective(config, runtime, inputs), runtime)


def _measure(trainer: "Trainer") -> tuple[dict[str, Any], int]:
    """Also the bytes of the state on each chip."""
    from marin_assets.lm.model import Transformer
    from marin_assets.training.dry_run.report import held_bytes, report_step, report_token

    config, runtime, shapes, step = trainer.config, trainer.runtime, trainer.state_shapes(), report_step(trainer)
    state = held_bytes((shapes, trainer.objective.constants))
    values: dict[str, Any] = {
        "compiles": True,
        "memory_bytes": step.memory,
        "cross_host_bytes": step.cross_host,
        "collective_bytes": step.traffic,
        "mesh": dict(runtime.mesh.shape),
        "remat": runtime.remat,
        "attention": runtime.attention,
    }
    if config.generates and isinstance(shapes.model, Transformer):
        token = report_token(shapes.model, runtime, config.batch_size, config.seq_len)
        values["memory_bytes"] = max(step.memory, state + token.memory)
        values["token_collective_bytes"] = sum(token.traffic.values())
    return values, state
