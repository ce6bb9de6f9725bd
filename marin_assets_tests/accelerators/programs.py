"""Run by test_compiled.py: the figures that `plan --compile` gives for a run, and more from its compiled program."""

import json
import sys

from marin_assets.artifacts.graph.resources import requested_hardware
from marin_assets.steps.training import dry_run
from marin_assets.steps.training.estimate import Inputs
from marin_assets.training.dry_run.collectives import array_shapes, parse
from marin_assets.training.dry_run.devices import absent_gpus, start_jax_without_devices
from marin_assets_tests.accelerators.runs import h100s, large_runs, pretraining


def trainer_of(run):
    hardware = requested_hardware(run.resources)
    return dry_run.shaped_trainer(run.recipe, Inputs({}), absent_gpus(hardware), hardware, print)


def overlaps_in_loops(program):
    """For each reduce-scatter inside a loop, the matrix products that run between its start and its end."""
    computations, counts = parse(program), []
    for instructions in (each for name, each in computations.items() if name != "ENTRY"):
        running = {}
        for name, instruction in instructions.items():
            called = [
                each.operation for callee in instruction.attribute("calls") for each in computations[callee].values()
            ]
            if instruction.operation == "reduce-scatter-start" or "reduce-scatter" in called:
                running[name] = 0
            elif instruction.operation == "custom-call" and "cublas" in instruction.rest:
                running = {start: products + 1 for start, products in running.items()}
            elif (start := instruction.rest.partition(")")[0]) in running:
                counts.append(running.pop(start))
            elif instruction.operation == "reduce-scatter" and len(instructions) > 20:
                counts.append(0)
    return counts


def step(name):
    from marin_assets.training.dry_run.report import report_step

    run = large_runs()[name]
    report = report_step(trainer := trainer_of(run))
    return {
        "memory": report.memory,
        "estimate": run.recipe.estimate(run.resources, {}).values["memory_per_device"],
        "cross_host": report.cross_host,
        "traffic": sum(report.traffic.values()),
        "kernels": [trainer.runtime.attention, trainer.runtime.experts],
        "overlaps": overlaps_in_loops(report.program),
        "squares": sum(
            sum(size % trainer.config.seq_len == 0 for size in shape) > 1 for _, shape in array_shapes(report.program)
        ),
    }


def token():
    from marin_assets.training.dry_run.report import report_token

    trainer = trainer_of(pretraining("token", h100s(1), 8, seq_len=1024))
    return {"traffic": sum(report_token(trainer.state_shapes().model, trainer.runtime, 8, 1024).traffic.values())}


if __name__ == "__main__":
    start_jax_without_devices()
    print(json.dumps(token() if sys.argv[1] == "token" else step(sys.argv[1])))
