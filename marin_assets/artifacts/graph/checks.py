"""Checks on an artifact. They run before it is committed, and their results stay in its record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.errors import MarinError

CheckResults = dict[str, dict[str, Any]]
"""`passed` and `message` by the check's name."""


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    blocking: bool
    """Whether a failure stops the commit, or only warns."""

    def result(self, passed: bool, message: str) -> CheckResults:
        return {self.name: {"passed": passed, "message": message}}


FILES_INTACT = Check("files_intact", "Every file is as the record lists it.", blocking=True)


class CheckFailure(MarinError):
    def __init__(self, message: str, results: CheckResults) -> None:
        super().__init__(message)
        self.results = results


def failures(results: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {name: f"check {name}: {result['message']}" for name, result in results.items() if not result["passed"]}
