"""What is left to do in a run. When a build ends, only its descendants and what they need are looked at again."""

import dataclasses
import heapq
from collections.abc import Iterable, Mapping, Sequence

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.planning.decision import BUILDS, Decision
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.orchestration.building.events import Failed, Finished

Outcome = Finished | Failed


@dataclasses.dataclass(eq=False)
class _Node:
    handle: ArtifactStep
    index: int
    """Inputs have lower ones."""
    children: list["_Node"] = dataclasses.field(default_factory=list)
    is_target: bool = False
    needed_by: int = 0
    needs: frozenset[str] = frozenset()
    """The inputs in whose `needed_by` it is counted."""

    @property
    def is_needed(self) -> bool:
        return self.is_target or self.needed_by > 0


class Agenda:
    def __init__(self, planner: Planner, failures: Mapping[str, str]) -> None:
        """`failures` has the errors of artifacts that are not to be tried again. It may grow."""
        self._planner, self._failures = planner, failures
        self._nodes: dict[str, _Node] = {}
        self._running: set[str] = set()
        self.ready: dict[str, ArtifactStep] = {}
        """The builds that can start."""
        self.pending: set[str] = set()
        """The artifacts that are ready or being built, and those that wait for one of them."""
        self.outcomes: dict[str, Outcome] = {}

    @property
    def decisions(self) -> dict[str, Decision]:
        return self._planner.decisions

    def add(self, targets: Sequence[ArtifactStep]) -> list[Outcome]:
        """Returns the outcomes that are known without a build, inputs first."""
        new = []
        for handle in (handle for handle in lineage(targets) if handle.name not in self._nodes):
            node = self._nodes[handle.name] = _Node(handle, len(self._nodes))
            for name in {parent.name for parent in handle.inputs}:
                self._nodes[name].children.append(node)
            new.append(node)
        self._decide(new)
        for handle in targets:
            self._nodes[handle.name].is_target = True
        return self._settle([*new, *(self._nodes[handle.name] for handle in targets)])

    def start(self, name: str) -> None:
        del self.ready[name]
        self._running.add(name)

    def end(self, outcome: Outcome) -> list[Outcome]:
        """Note how a build ended. Returns the outcomes that follow from it."""
        name = outcome.handle.name
        self._running.remove(name)
        self.outcomes[name] = outcome
        before = self.decisions[name]
        self.decisions[name] = outcome.decision if isinstance(outcome, Finished) else _refused(before, outcome.message)
        descendants = _descendants(self._nodes[name])
        self._decide(node for node in descendants if not isinstance(self.outcomes.get(node.handle.name), Failed))
        return self._settle([self._nodes[name], *descendants])

    def _decide(self, nodes: Iterable[_Node]) -> None:
        for handle in (node.handle for node in nodes):
            decision = self._planner.decide(handle)
            if decision.action in BUILDS and handle.name in self._failures:
                decision = _refused(decision, self._failures[handle.name])
            self.decisions[handle.name] = decision
            if decision.action != "cached":
                # A cache hit lapses if a deleted ancestor is built again for another target, and comes out different.
                self.outcomes.pop(handle.name, None)
        self._planner.store.hashes.save()

    def _settle(self, changed: list[_Node]) -> list[Outcome]:
        queued = {node.index: node for node in self._update_needs(changed)}
        order, outcomes = sorted(queued), []
        while order:
            node = queued[heapq.heappop(order)]
            name, was_pending = node.handle.name, node.handle.name in self.pending
            if outcome := self._update_state(node):
                self.outcomes[name] = outcome
                outcomes.append(outcome)
            for child in node.children if was_pending != (name in self.pending) else ():
                if child.index not in queued:
                    queued[child.index] = child
                    heapq.heappush(order, child.index)
        return outcomes

    def _update_needs(self, changed: list[_Node]) -> list[_Node]:
        """Returns them with the ancestors that have come to be needed, or are no longer."""
        touched = list(changed)
        for node in touched:
            needs = frozenset(self.decisions[node.handle.name].needs if node.is_needed else ())
            for name in needs ^ node.needs:
                parent = self._nodes[name]
                was_needed = parent.is_needed
                parent.needed_by += 1 if name in needs else -1
                if parent.is_needed != was_needed:
                    touched.append(parent)
            node.needs = needs
        return touched

    def _update_state(self, node: _Node) -> Outcome | None:
        handle, name = node.handle, node.handle.name
        if name in self._running:
            return None
        decision = self.decisions[name]
        # Even a cache hit is not final while an ancestor, deleted earlier, is being built again.
        awaited = decision.needs if decision.action == "blocked" else (parent.name for parent in handle.inputs)
        must_wait = not self.pending.isdisjoint(awaited)
        self.pending.discard(name)
        if name not in self.outcomes and decision.action in BUILDS and node.is_needed and not must_wait:
            self.ready[name] = handle
            self.pending.add(name)
            return None
        self.ready.pop(name, None)
        if name in self.outcomes:
            return None
        if decision.action == "refused" and node.is_needed:
            return Failed(handle, decision.reason, decision.checks)
        if must_wait:
            self.pending.add(name)
        return Finished(handle, decision) if decision.action == "cached" and not must_wait else None


def _refused(decision: Decision, reason: str) -> Decision:
    return dataclasses.replace(decision, action="refused", reason=reason, record=None, needs=(), absent=False)


def _descendants(node: _Node) -> list[_Node]:
    """Inputs first."""
    found: set[_Node] = set()
    stack = list(node.children)
    while stack:
        if (child := stack.pop()) not in found:
            found.add(child)
            stack += child.children
    return sorted(found, key=lambda child: child.index)
