"""`checkpoint_at` and `branch`: any step of a run, and another way on from there."""

import dataclasses
from typing import Any

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.errors import ConfigError
from marin_assets.fields import Decorated, check_keywords, reject, suggests_keywords, with_keyword_check
from marin_assets.steps.training.arguments import argument_names, vary
from marin_assets.steps.training.branch_point import BranchPoint
from marin_assets.steps.training.recipe import Trains
from marin_assets.steps.training.train_lm import Checkpoint


def _point(run: Any, step: Any, **more: Any) -> tuple[Trains, BranchPoint]:
    if not (isinstance(run, ArtifactStep) and isinstance(recipe := run.recipe, Trains)):
        reject("run", run, "a handle from `train_lm`, `train_dpo`, `train_grpo`, `branch` or `checkpoint_at`")
    own = recipe.branch
    # A step of a run changes nothing, so it is no phase of its own.
    earlier = own and (own.earlier if own.stops else dataclasses.replace(own, run=None))
    point = BranchPoint(run=run, step=step, before={}, earlier=earlier, **more)
    last = recipe.num_train_steps if recipe.stop_step is None else recipe.stop_step
    if last is not None and point.step > last:
        raise ConfigError(f"{run} ends at step {last:,}, so it has no step {point.step:,}")
    if max(point.skip_steps, default=0) > (recipe.num_train_steps or float("inf")):
        reject("skip_steps", list(point.skip_steps), f"among the {recipe.num_train_steps:,} steps of {run}")
    return recipe, point


def _parent_of(run: ArtifactStep[Any]) -> ArtifactStep[Any]:
    assert run.parent_run is not None
    return run.parent_run


@suggests_keywords
def checkpoint_at(run: ArtifactStep[Any], step: int) -> ArtifactStep[Checkpoint]:
    """The checkpoint of any step of a run, as if the run had been stopped there.

    If that step's state was not kept, it is trained again from the nearest one before it, and its losses are checked
    against the run's. A run that failed or was stopped is not finished for it.

    Args:
        run: A handle from `train_lm`, `train_dpo`, `train_grpo` or `branch`.
        step: How many steps the model has taken. 0 gives the weights that the run started from.

    Returns:
        A handle named `<run>-step-<step>`, with the run's version and resources.

    Example:
        early = checkpoint_at(checkpoint, 20)
        scored = perplexity("evals/early", early, {"notes": notes}, "dev")
    """
    recipe, point = _point(run, step, stops=True)
    owner = run
    while recipe.branch and point.step < recipe.branch.step:  # That step is an ancestor's.
        recipe, point = _point(owner := _parent_of(owner), step, stops=True)
    unchanged = dataclasses.replace(recipe, branch=point, run_id=None, profile_steps=())
    return make_handle(f"{run.name}-step-{point.step}", run.version, unchanged, run.resources)


def _suggests_changes(function: Decorated) -> Decorated:
    known = ["name", "run", "step", "version", "skip_steps", *argument_names()]
    return with_keyword_check(function, "branch", known, dotted=True)


@_suggests_changes
def branch(name: str, run: ArtifactStep[Any], step: int, version: str, **changes: Any) -> ArtifactStep[Checkpoint]:
    """Go on from a step of a run, with its weights, its optimizer's state and its place in the data.

    Without changes, the branch ends with the run's weights. Steps, schedules and shares count from the run's step 0,
    and each cache keeps its order and position. A state that was not kept is trained again, as by `checkpoint_at`. A
    run that failed or was stopped is not finished for it.

    Args:
        name: The artifact's name in the store, such as `"checkpoints/cooled"`.
        run: A handle from `train_lm`, `train_dpo`, `train_grpo`, `branch` or `checkpoint_at`.
        step: The last step that is the run's.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        **changes: Arguments of the run's own function, which apply after `step`. `model`, `init_from`, `lora`,
            `seq_len`, `shuffle_block` and the kind of optimizer must stay. `skip_steps=[...]` drops the batches that
            those steps of the run had, and later batches move up.

    Returns:
        A handle to the checkpoint. Its `metrics.jsonl` starts with the run's steps.

    Example:
        cooled = branch(
            "checkpoints/cooled", checkpoint, 20, "dev", num_train_steps=25,
            optimizer=AdamConfig(lr_schedule="wsd", decay=5),
        )
    """
    skip_steps = changes.pop("skip_steps", None)
    recipe, point = _point(run, step, skip_steps=skip_steps)
    while recipe.stop_step is not None and point.step < recipe.stop_step:
        recipe, point = _point(run := _parent_of(run), step, skip_steps=skip_steps)
    if point.step < recipe.branch_step:
        raise ConfigError(
            f"{run} is itself a branch from step {recipe.branch_step:,}, so step {point.step:,} is not its own. "
            f"Branch from {_parent_of(run)} instead."
        )
    check_keywords(f"a branch of {run}", (key.partition(".")[0] for key in changes), argument_names(run))
    unchanged = dataclasses.replace(recipe, branch=point, run_id=None, profile_steps=())
    return vary(make_handle(name, version, unchanged, run.resources), name, changes, "branch")
