"""Google's TPU and Secret Manager services, with timeouts, retries and short messages."""

import contextlib
import datetime
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import requests
from google.api_core import exceptions
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials
from google.cloud import secretmanager_v1, tpu_v2

from marin_assets.compute.backend import OWNER, OWNER_LABEL
from marin_assets.compute.clusters import Cluster
from marin_assets.errors import MarinError, Unavailable
from marin_assets.retries import retrying

_ENDPOINTS = {"tpu": "https://tpu.googleapis.com", "secrets": "https://secretmanager.googleapis.com"}
# Without status 429, which here means that the project lacks the quota.
_RETRYABLE = (exceptions.ServerError, requests.ConnectionError, requests.Timeout, auth_errors.TransportError)
_RETRY = retrying(lambda error: isinstance(error, _RETRYABLE), seconds=90)
# The clients have no timeout of their own. Every request that changes something is safe to repeat.
RPC_OPTIONS: dict[str, Any] = {"timeout": 60, "retry": _RETRY.wraps}
ZONE_REFUSALS = (exceptions.BadRequest, exceptions.Forbidden)
"""Errors that may hold for one zone or one type of TPU only."""


@contextlib.contextmanager
def reporting_errors(action: str) -> Iterator[None]:
    try:
        yield
    except auth_errors.DefaultCredentialsError:
        raise MarinError(
            "no Google Cloud credentials were found. Run `gcloud auth application-default login`."
        ) from None
    except (exceptions.RetryError, exceptions.TooManyRequests, *_RETRYABLE) as error:
        raise Unavailable(f"cannot {action}: {cause_of(getattr(error, 'cause', error))}") from error
    except (exceptions.GoogleAPICallError, auth_errors.GoogleAuthError) as error:
        raise MarinError(f"cannot {action}: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """Without the method and address that the client puts first."""
    text = str(getattr(error, "message", error))
    return text.partition(": ")[2] if text.startswith(("GET ", "POST ", "DELETE ")) else text


class Service:
    def __init__(self, cluster: Cluster) -> None:
        if unknown := set(cluster.endpoints) - set(_ENDPOINTS):
            raise MarinError(f"`endpoints` takes {' and '.join(_ENDPOINTS)}, not {', '.join(unknown)}")
        self.project, self.endpoints = f"projects/{cluster.project}", _ENDPOINTS | dict(cluster.endpoints)

    def _options(self, name: str) -> dict[str, Any]:
        # Credentials are never sent without TLS.
        credentials = AnonymousCredentials() if self.endpoints[name].startswith("http://") else None
        return {
            "transport": "rest",
            "credentials": credentials,
            "client_options": {"api_endpoint": self.endpoints[name]},
        }

    @cached_property
    def tpu(self) -> tpu_v2.TpuClient:
        return tpu_v2.TpuClient(**self._options("tpu"))

    @cached_property
    def _secrets(self) -> secretmanager_v1.SecretManagerServiceClient:
        return secretmanager_v1.SecretManagerServiceClient(**self._options("secrets"))

    def zone(self, name: str) -> str:
        return f"{self.project}/locations/{name}"

    @cached_property
    def zones(self) -> list[str]:
        names, token = [], ""
        with reporting_errors("list the zones that have TPUs"):
            while True:
                page = self.tpu.list_locations({"name": self.project, "page_token": token}, **RPC_OPTIONS)
                names += [location.location_id for location in page.locations]
                if not (token := page.next_page_token):
                    return sorted(names)

    def offers(self, zone: str, accelerator: str) -> bool:
        with reporting_errors(f"look up {accelerator} in {zone}"):
            try:
                self.tpu.get_accelerator_type(name=f"{self.zone(zone)}/acceleratorTypes/{accelerator}", **RPC_OPTIONS)
            except exceptions.NotFound:
                return False
        return True

    def resource(self, name: str) -> tpu_v2.QueuedResource | None:
        with reporting_errors(f"look up {name}"), contextlib.suppress(exceptions.NotFound):
            return self.tpu.get_queued_resource(name=name, **RPC_OPTIONS)
        return None

    def resources(self, zone: str) -> list[tpu_v2.QueuedResource]:
        with reporting_errors(f"list the TPUs in {zone}"):
            return list(self.tpu.list_queued_resources(parent=self.zone(zone), **RPC_OPTIONS))

    def delete_resource(self, name: str) -> bool:
        """False if the service will not yet, as it does while the slice is being provisioned."""
        with reporting_errors(f"delete {name}"), contextlib.suppress(exceptions.NotFound):
            try:
                self.tpu.delete_queued_resource(request={"name": name, "force": True}, **RPC_OPTIONS)
            except (exceptions.BadRequest, exceptions.Conflict):
                return False
        return True

    def start_up_error(self, node: str) -> str | None:
        """What the start-up script of one of the node's VMs has reported."""
        with reporting_errors(f"look up {node}"), contextlib.suppress(exceptions.ClientError):
            found = self.tpu.get_guest_attributes({"name": node, "query_path": "marin/"}, **RPC_OPTIONS)
            return next((item.value for each in found.guest_attributes for item in each.query_value.items), None)
        return None

    def secret_version(self, name: str) -> str:
        return f"{self.project}/secrets/{name}/versions/latest"

    def put_secret(self, name: str, values: Mapping[str, str], lifetime: datetime.timedelta) -> None:
        """It expires by itself, in case the coordinator dies before deleting it."""
        secret = secretmanager_v1.Secret(replication={"automatic": {}}, labels={OWNER_LABEL: OWNER}, ttl=lifetime)
        with reporting_errors("keep the job's variables in Secret Manager"):
            with contextlib.suppress(exceptions.Conflict):
                self._secrets.create_secret(parent=self.project, secret_id=name, secret=secret, **RPC_OPTIONS)
            version = {"parent": f"{self.project}/secrets/{name}", "payload": {"data": json.dumps(values).encode()}}
            self._secrets.add_secret_version(version, **RPC_OPTIONS)

    def read_secret(self, name: str) -> dict[str, str]:
        with reporting_errors(f"read the secret {name}"):
            version = self._secrets.access_secret_version(name=self.secret_version(name), **RPC_OPTIONS)
            return json.loads(version.payload.data)

    def delete_secret(self, name: str) -> None:
        with reporting_errors(f"delete the secret {name}"), contextlib.suppress(exceptions.NotFound):
            self._secrets.delete_secret(name=f"{self.project}/secrets/{name}", **RPC_OPTIONS)
