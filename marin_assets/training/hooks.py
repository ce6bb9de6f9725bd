"""What the training loop asks of its caller, and tells it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from marin_assets.lm.any_model import Model
from marin_assets.training.activities import Activity
from marin_assets.training.metrics import Row


@dataclass(frozen=True, kw_only=True)
class Hooks:
    starting_weights: Callable[[Model], Model | None] = lambda shapes: None
    """Called, with the model's shapes and shardings, if there is no state to resume or that has only an adapter."""
    on_resume: Callable[[int], None] = lambda step: None
    """Called with the step of the newest intact state, or with 0."""
    on_start: Callable[[Model], None] = lambda model: None
    """Called before the first step that this attempt takes."""
    evaluation_at: Callable[[int], Activity | None] = lambda step: Activity.VALIDATION
    """What is done with a step's weights. If nothing, the next step is queued before the host waits for that one."""
    more_metrics: Callable[[Row, Model | None], Row] = lambda row, model: {}
    """Called for every step. It gets the weights at those that have an evaluation."""
    scored: Mapping[str, str] = field(default_factory=dict)
    """For each prefix of the evaluations among `more_metrics`, a hash of what they are scored on."""
    rescored_since_0_1: tuple[str, ...] = ()
    """Those prefixes that release 0.1, whose states have no such hashes, scored on something else in this folder."""
    on_step: Callable[[Row], None] = lambda row: None
    log: Callable[[str], None] = print
    should_stop: Callable[[], bool] = lambda: False
    """Once this is true in any process, the state is saved and `Interrupted` is raised."""
    announce: Callable[[Activity, int], None] = lambda activity, step: None
    """Called in every process as it turns to something else, with the step that this belongs to."""
