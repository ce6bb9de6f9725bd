"""A deployed Dagster, through its webserver's GraphQL API."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx2

from marin_assets import storage
from marin_assets.errors import MarinError, Unavailable
from marin_assets.url_credentials import redact_url

Match = TypeVar("Match")

SUBMITTED_JOB = "submitted"
SUBMISSIONS_FILE = ".accepts-submissions"
"""A code location without a cluster has that job only once this file is in its store."""
STORE_LABEL = "marin_store"
"""The metadata of a sensor by which our own code location names its store."""
EXPERIMENTS_TAG, USER_TAG, SECRET_TAG = "marin/experiments", "marin/user", "marin/secret"
FAILURE_EVENTS = ("ExecutionStepFailureEvent", "RunFailureEvent")

_ERROR = "__typename ... on Error { message }"
_RUN = "runId jobName status creationTime startTime endTime tags { key value }"
_ENDED = ("success", "failure", "canceled")
_SEARCHED_RUNS = 1000


@dataclass(frozen=True)
class Run:
    id: str
    status: str
    what: str
    user: str | None
    created: str
    seconds: float | None
    tags: dict[str, str]

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDED


@dataclass(frozen=True)
class Entry:
    """One event of a run's log."""

    time: str
    kind: str
    text: str
    asset: str | None


def iso_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def _run(found: dict[str, Any]) -> Run:
    tags = {tag["key"]: tag["value"] for tag in found["tags"]}
    start, end = found["startTime"], found["endTime"] or datetime.datetime.now().timestamp()
    what = tags.get(EXPERIMENTS_TAG) or ("assets" if found["jobName"].startswith("__") else found["jobName"])
    seconds = start and round(end - start, 1)
    return Run(
        found["runId"],
        found["status"].lower(),
        what,
        tags.get(USER_TAG),
        iso_time(found["creationTime"]),
        seconds,
        tags,
    )


def _entry(found: dict[str, Any]) -> Entry:
    error = (found.get("error") or {}).get("message", "").removeprefix("dagster._core.definitions.events.Failure: ")
    text = found.get("message", "") if not error or "DagsterExecutionInterruptedError" in error else error
    asset = "/".join(found["assetKey"]["path"]) if "assetKey" in found else None
    return Entry(iso_time(int(found.get("timestamp", 0)) / 1000), found["__typename"], text.strip(), asset)


def only_match(found: Sequence[Match], text: str, if_none: str) -> Match:
    """The one run whose id starts with the text."""
    if len(found) > 1:
        raise MarinError(f"{len(found)} runs have an id that starts with {text}. Give more of it.")
    if not found:
        raise MarinError(if_none)
    return found[0]


class Deployment:
    def __init__(self, url: str) -> None:
        self._url, self.address = url.rstrip("/"), redact_url(url.rstrip("/"))
        self._certificates = httpx2.create_ssl_context()  # Loading them takes longer than a query.

    def _query(self, query: str, **variables: Any) -> Any:
        """The value of the query's only field."""
        try:
            body = {"query": query, "variables": variables}
            response = httpx2.post(f"{self._url}/graphql", json=body, timeout=120, verify=self._certificates)
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"no Dagster answers at {self.address} ({error}). Forward its port to there, or set the cluster's "
                "`dagster` in .marin.yaml."
            ) from None
        try:
            (value,) = response.json()["data"].values()
        except (ValueError, LookupError, AttributeError, TypeError):
            raise Unavailable(f"{self.address} does not answer as Dagster does (HTTP {response.status_code})") from None
        if "message" in value:
            raise MarinError(f"Dagster at {self.address} says: {value['message'].strip()}")
        return value

    def page(self, run_id: str) -> str:
        return f"{self.address}/runs/{run_id}"

    def location(self) -> dict[str, str]:
        """Selects the job that takes submitted experiments. A code location without a cluster is made to add it."""
        stores = "sensors { metadataEntries { label ... on PathMetadataEntry { path } } }"
        fields = (
            f"{_ERROR} ... on RepositoryConnection {{ nodes {{ name location {{ name }} jobs {{ name }} {stores} }} }}"
        )
        repositories = self._query(f"{{ repositoriesOrError {{ {fields} }} }}")["nodes"]
        for repository in sorted(repositories, key=lambda each: {"name": SUBMITTED_JOB} not in each["jobs"]):
            location = repository["location"]["name"]
            if {"name": SUBMITTED_JOB} in repository["jobs"] or self._add_job(location, repository["sensors"]):
                names = {"repositoryName": repository["name"], "repositoryLocationName": location}
                return names | {"jobName": SUBMITTED_JOB}
        raise MarinError(f"Dagster at {self.address} has not loaded the code location marin_assets.definitions")

    def _add_job(self, location: str, sensors: list[dict[str, Any]]) -> bool:
        entries = [entry for sensor in sensors for entry in sensor["metadataEntries"] if entry["label"] == STORE_LABEL]
        if entries:
            storage.write_bytes(storage.join(entries[0]["path"], SUBMISSIONS_FILE), b"")
            reload = f"reloadRepositoryLocation(repositoryLocationName: $name) {{ {_ERROR} }}"
            self._query(f"mutation($name: String!) {{ {reload} }}", name=location)
        return bool(entries)

    def submit(self, location: Mapping[str, str], config: Mapping[str, Any], tags: Mapping[str, str]) -> str:
        launch = {
            "selector": location,
            "runConfigData": {"ops": {"build_submitted": {"config": config}}},
            "executionMetadata": {"tags": [{"key": key, "value": value} for key, value in tags.items()]},
        }
        fields = f"{_ERROR} ... on LaunchRunSuccess {{ run {{ runId }} }}"
        answer = self._query(
            f"mutation($p: ExecutionParams!) {{ launchRun(executionParams: $p) {{ {fields} }} }}", p=launch
        )
        if "run" not in answer:
            raise MarinError(f"Dagster refused the run ({answer['__typename']}). Is its marin-assets older than yours?")
        return answer["run"]["runId"]

    def runs(self, limit: int, ids: list[str] | None = None) -> list[Run]:
        """Newest first."""
        fields = f"{_ERROR} ... on Runs {{ results {{ {_RUN} }} }}"
        query = f"query($n: Int, $ids: [String]) {{ runsOrError(limit: $n, filter: {{runIds: $ids}}) {{ {fields} }} }}"
        return list(map(_run, self._query(query, n=limit, ids=ids)["results"]))

    def run(self, text: str) -> Run:
        """The run whose id is, or starts with, the text."""
        found = self.runs(1, [text]) or [run for run in self.runs(_SEARCHED_RUNS) if text and run.id.startswith(text)]
        return only_match(
            found, text, f"Dagster at {self.address} has no run {text}. `marin-assets job list` shows its runs."
        )

    def log(self, run_id: str, cursor: str | None = None) -> tuple[list[Entry], str | None]:
        """The entries after a cursor, and the cursor for those that follow."""
        event = """__typename ... on MessageEvent { message timestamp } ... on ErrorEvent { error { message } }
            ... on MaterializationEvent { assetKey { path } }"""
        fields = f"{_ERROR} ... on EventConnection {{ cursor hasMore events {{ {event} }} }}"
        query = f"query($id: ID!, $cursor: String) {{ logsForRun(runId: $id, afterCursor: $cursor) {{ {fields} }} }}"
        entries: list[Entry] = []
        while True:
            page = self._query(query, id=run_id, cursor=cursor)
            entries += map(_entry, page["events"])
            cursor = page["cursor"]
            if not page["hasMore"]:
                return entries, cursor

    def results(self, run: Run) -> tuple[list[str], str | None]:
        """The artifacts that it has finished, and why it failed."""
        entries = self.log(run.id)[0]
        errors = [entry.text for entry in entries if entry.kind in FAILURE_EVENTS and run.status == "failure"]
        return [entry.asset for entry in entries if entry.asset], next(iter(errors), None)

    def stop(self, run_id: str) -> None:
        try:
            self._terminate(run_id, "SAFE_TERMINATE")
        except MarinError:
            # The run may have moved on since the caller looked at it.
            run = self.run(run_id)
            if run.status in ("starting", "not_started"):
                # Dagster terminates no run between its queue and its start. One marked as canceled never starts.
                self._terminate(run_id, "MARK_AS_CANCELED_IMMEDIATELY")
            elif not run.has_ended and run.status != "canceling":
                self._terminate(run_id, "SAFE_TERMINATE")

    def _terminate(self, run_id: str, policy: str) -> None:
        fields = f"{_ERROR} ... on TerminateRunFailure {{ message }}"
        mutation = f"terminateRun(runId: $id, terminatePolicy: {policy}) {{ {fields} }}"
        self._query(f"mutation($id: String!) {{ {mutation} }}", id=run_id)
