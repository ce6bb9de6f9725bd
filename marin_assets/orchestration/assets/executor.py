"""The executor of our own code location and of scripts: every step is a thread of the run's process.

The work happens in workers, so a process for each step would only add seconds of start-up. Dagster's in-process
executor has no such cost, but runs one step at a time. This one is built from the same private parts as that, which is
one reason why Dagster's version has an upper bound.
"""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import dagster as dg
from dagster._core.execution.api import ExecuteRunWithPlanIterable
from dagster._core.execution.compute_logs import create_compute_log_file_key
from dagster._core.execution.context.system import PlanExecutionContext, PlanOrchestrationContext
from dagster._core.execution.context_creation_job import PlanExecutionContextManager
from dagster._core.execution.plan.active import ActiveExecution
from dagster._core.execution.plan.execute_plan import dagster_event_sequence_for_step
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.execution.plan.step import ExecutionStep
from dagster._core.execution.retries import RetryMode
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager

from marin_assets.orchestration.assets.graph import Graph
from marin_assets.orchestration.assets.run_state import RunState

_POLL_SECONDS, _LOOK_SECONDS = 0.1, 1
_SPARE_STEPS = 16
"""More steps start than can build, so that those which are cached or refused say so while the others are busy."""
_LAST_WORDS_SECONDS = 5
"""After an interrupt, a step without workers gets this long. It may be hashing a large source, and is then left."""


def thread_executor(graph: Graph, *, interrupt_cancels: bool = False) -> dg.ExecutorDefinition:
    """With `interrupt_cancels`, a signal cancels the run. Otherwise Dagster takes it for a crash, and may retry."""
    cores, *_, slots = graph.compute.limits()

    @dg.executor(name="threads", config_schema=dg.in_process_executor.config_schema.as_field())
    def threads(context: dg.InitExecutorContext) -> dg.Executor:
        retries = RetryMode.from_config(context.executor_config["retries"])  # type: ignore[arg-type]
        assert retries is not None
        return _ThreadExecutor(graph.run_key, int(cores + slots) + _SPARE_STEPS, retries, interrupt_cancels)

    return threads


@dataclass(frozen=True)
class _StepEnded:
    error: BaseException | None


@dataclass
class _ThreadExecutor(dg.Executor):
    run_key: str
    most_steps: int
    retry_mode: RetryMode
    interrupt_cancels: bool

    @property
    def retries(self) -> RetryMode:
        return self.retry_mode

    def execute(
        self, plan_context: PlanOrchestrationContext, execution_plan: ExecutionPlan
    ) -> Iterator[dg.DagsterEvent]:
        with_resources = PlanExecutionContextManager(
            job=plan_context.job,
            retry_mode=plan_context.retry_mode,
            execution_plan=execution_plan,
            run_config=plan_context.run_config,
            dagster_run=plan_context.dagster_run,
            instance=plan_context.instance,
            raise_on_error=plan_context.raise_on_error,
            output_capture=plan_context.output_capture,
        )
        yield from ExecuteRunWithPlanIterable(execution_plan, self._run_plan, with_resources)

    def _run_plan(self, job_context: PlanExecutionContext, execution_plan: ExecutionPlan) -> Iterator[dg.DagsterEvent]:
        # Loading a code location does not need SQLAlchemy.
        from marin_assets.orchestration.assets.sqlite_log import keeping_connections

        instance, run = job_context.instance, job_context.dagster_run
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_connections(instance))
            if not isinstance(logs := instance.compute_log_manager, NoOpComputeLogManager):
                key = logs.build_log_key_for_run(run.run_id, create_compute_log_file_key())
                captured = stack.enter_context(logs.capture_logs(key))
                yield dg.DagsterEvent.capture_logs(
                    job_context, list(execution_plan.step_keys_to_execute), key, captured
                )
            pools = stack.enter_context(InstanceConcurrencyContext(instance, run))
            active = stack.enter_context(
                execution_plan.start(
                    self.retry_mode, max_concurrent=self.most_steps, instance_concurrency_context=pools
                )
            )
            # An interrupted step's end is not passed on to Dagster's account, which would free its slot in a pool.
            stack.push(lambda error, *_: _free_slots(instance, run.run_id) if error else None)
            steps = _Steps(job_context, active, self.run_key)
            try:
                yield from steps.run()
            except GeneratorExit:
                steps.stop()
                raise
            except BaseException as error:
                is_interrupt = isinstance(error, dg.DagsterExecutionInterruptedError)
                if is_interrupt and self.interrupt_cancels and not _is_cancelled(instance, run.run_id):
                    instance.report_run_canceling(run)
                yield from steps.stop()
                raise


def _free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def _is_cancelled(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return run is None or run.status != dg.DagsterRunStatus.STARTED


class _Steps:
    """The steps of one run. Only the run's own thread touches Dagster's account of them."""

    def __init__(self, context: PlanExecutionContext, active: ActiveExecution, run_key: str) -> None:
        self._context, self._active, self._run_key = context, active, run_key
        self._messages: queue.SimpleQueue[dg.DagsterEvent | _StepEnded] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._state: RunState | None = None

    def run(self) -> Iterator[dg.DagsterEvent]:
        running, next_look = 0, 0.0
        while running or not self._active.is_complete:
            if self._active.check_for_interrupts():
                raise dg.DagsterExecutionInterruptedError
            # A look at the plan takes time in proportion to its size. Without news, only a pool or a retry needs one.
            if time.monotonic() >= next_look and self._messages.empty():
                next_look = time.monotonic() + _LOOK_SECONDS
                yield from self._active.plan_events_iterator(self._context)
                for step in self._active.get_steps_to_execute():
                    self._start(step)
                    running += 1
                for event in self._active.concurrency_event_iterator(self._context):
                    print(f"waiting  {event.step_key}: {event.message}", file=sys.stderr, flush=True)
                    yield event
                continue
            try:
                message = self._messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(message, dg.DagsterEvent):
                yield message
                self._active.handle_event(message)
            elif message.error:
                raise message.error
            else:
                running, next_look = running - 1, 0

    def _start(self, step: ExecutionStep) -> None:
        context = self._context.for_step(step, self._active.get_known_state())
        self._state = getattr(context.resources, self._run_key)

        def run() -> None:
            try:
                for event in dagster_event_sequence_for_step(context):
                    self._messages.put(event)
            except BaseException as error:
                self._messages.put(_StepEnded(error))
            else:
                self._messages.put(_StepEnded(None))

        thread = threading.Thread(target=run, name=step.key, daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def stop(self) -> list[dg.DagsterEvent]:
        """Wait until the workers have saved, or for another interrupt. Returns the steps' last events."""
        if self._state is not None:
            self._state.stop()
            deadline = time.monotonic() + _LAST_WORDS_SECONDS
            while (
                thread := next(filter(threading.Thread.is_alive, self._threads), None)
            ) and time.monotonic() < deadline:
                thread.join(_POLL_SECONDS)
                if self._active.check_for_interrupts():
                    self._state.stop()
                if self._state.is_building:
                    deadline = time.monotonic() + _LAST_WORDS_SECONDS
        messages = [self._messages.get() for _ in range(self._messages.qsize())]
        return [message for message in messages if isinstance(message, dg.DagsterEvent)]
