"""The arguments of the call that made a run's handle, and the handle that other arguments would give."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.errors import ConfigError
from marin_assets.fields import keywords_of, nearest_name
from marin_assets.steps.training.next_token import TrainLm
from marin_assets.steps.training.recipe import Trains
from marin_assets.steps.training.train_dpo import TrainDpo, train_dpo
from marin_assets.steps.training.train_grpo import TrainGrpo, train_grpo
from marin_assets.steps.training.train_lm import train_lm

_TRAINERS: dict[type, Callable[..., ArtifactStep[Any]]] = {
    TrainLm: train_lm,
    TrainDpo: train_dpo,
    TrainGrpo: train_grpo,
}
_LENGTHS = {"num_train_steps", "num_train_epochs"}
_LATER_STAGES = {"datasets": "stages", "batch_size": "batch_stages"}
_FIXED = ("model", "init_from", "lora", "seq_len", "shuffle_block")


def argument_names(run: ArtifactStep[Any] | None = None) -> list[str]:
    """Those of its function, or without a run of any trainer, apart from the name and the version."""
    functions = [_TRAINERS[type(run.recipe)]] if run else _TRAINERS.values()
    return list(dict.fromkeys(name for function in functions for name in keywords_of(function, positional=2) or ()))


def arguments_of(run: ArtifactStep[Any]) -> dict[str, Any]:
    """As its function has checked them. `datasets` and `batch_size` are those of the first stage."""
    names = {*argument_names(run), *(_LATER_STAGES.values() if isinstance(run.recipe, TrainLm) else ())}
    fields = (field.name for field in dataclasses.fields(run.recipe) if field.name in names)
    return {name: getattr(run.recipe, name) for name in fields} | {"resources": run.resources}


def vary(base: ArtifactStep[Any], name: str, changes: Mapping[str, Any], owner: str) -> ArtifactStep[Any]:
    """What the call that made `base` gives with some arguments, or dotted paths into them, changed.

    What that call worked out from its arguments is worked out anew. An error starts with `owner`.
    """
    recipe, arguments = base.recipe, arguments_of(base)
    assert isinstance(recipe, Trains)
    touched = {dotted.partition(".")[0] for dotted in changes}
    if isinstance(recipe, TrainLm) and recipe.seq_len_follows_model:
        arguments["seq_len"] = None
    if any(changes.get(length) is not None for length in _LENGTHS):
        arguments, touched = arguments | dict.fromkeys(_LENGTHS), touched | _LENGTHS
    for first, later in _LATER_STAGES.items() if isinstance(recipe, TrainLm) else ():
        touched |= {later} if first in changes else set()
        # A branch keeps the stages that it inherits, even if it ends before them.
        if first in changes or (recipe.branch and later not in touched):
            arguments[later] = ()
    arguments = _with_changes(arguments, changes, owner)
    for first, later in _LATER_STAGES.items():
        if stages := arguments.pop(later, ()):
            arguments[first] = [(0, arguments[first]), *((stage.start, getattr(stage, first)) for stage in stages)]
    varied = _TRAINERS[type(recipe)](name, base.version, **arguments)
    if recipe.branch is None:
        return varied
    values = {field: getattr(varied.recipe, field) for field in touched - {"resources"}}
    return make_handle(name, base.version, _branch_with(recipe, values, owner), varied.resources)


def _branch_with(recipe: Trains, values: Mapping[str, Any], owner: str) -> Trains:
    assert recipe.branch is not None
    if recipe.branch.stops:
        raise ConfigError(f"{owner}: a step of a run has no arguments to change. Use `branch` to go on from it.")
    parent = recipe.parent
    harmless = {field.name for field in dataclasses.fields(recipe) if field.metadata.get("operational")}
    named = sorted({*recipe.branch.before, *values} - harmless - set(recipe.ignored_on_resume))
    now = {field: values.get(field, getattr(recipe, field)) for field in named}
    before = {field: getattr(parent, field) for field in named if getattr(parent, field) != now[field]}
    kinds = {type(parent.optimizer), type(now.get("optimizer", parent.optimizer))}
    fixed = [*(field for field in _FIXED if field in before), *["the kind of optimizer"] * (len(kinds) > 1)]
    if fixed:
        raise ConfigError(
            f"{owner}: {fixed[0]} cannot change in a branch, which goes on with the run's state and place in the data. "
            f"Start a new run with init_from=checkpoint_at(run, {recipe.branch.step}) instead."
        )
    changed = dataclasses.replace(recipe, **values, branch=dataclasses.replace(recipe.branch, before=before))
    if (changed.num_train_steps or math.inf) < recipe.branch.step:
        raise ConfigError(
            f"{owner}: num_train_steps counts from the run's step 0, so {changed.num_train_steps:,} would end before "
            f"the branch starts. For so many more steps, give {recipe.branch.step + (changed.num_train_steps or 0):,}."
        )
    changed.check_has_steps(changed.num_train_steps or -1)
    return changed


def _with_changes(config: Any, changes: Mapping[str, Any], owner: str, path: str = "") -> Any:
    """Set dotted fields all at once, so that only the finished config has to be valid."""
    is_dict = isinstance(config, Mapping)
    if not is_dict and not dataclasses.is_dataclass(config):
        raise ConfigError(f"{owner}: {path.rstrip('.')} is {config!r}, which has no fields")
    current = (
        dict(config) if is_dict else {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    )
    updates = {}
    for name in dict.fromkeys(dotted.partition(".")[0] for dotted in changes):
        if name not in current:
            nearest = nearest_name(name, known := list(map(str, current)))
            advice = f"Did you mean {path + nearest!r}?" if nearest else f"There are: {', '.join(known)}"
            raise ConfigError(f"{owner}: there is no field {path}{name}. {advice}")
        inner = {dotted.partition(".")[2]: value for dotted, value in changes.items() if dotted.startswith(name + ".")}
        value = changes.get(name, current[name])
        updates[name] = _with_changes(value, inner, owner, f"{path}{name}.") if inner else value
    return current | updates if is_dict else dataclasses.replace(config, **updates)
