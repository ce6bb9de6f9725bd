"""One namespace of a Kubernetes API server: plain JSON, retries, and short messages."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import urllib3
from kubernetes import client, config

from marin_assets.errors import MarinError, Unavailable
from marin_assets.redaction import redacted_start
from marin_assets.retries import retrying

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_TIMEOUT_SECONDS = 30


def is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


class Namespace:
    def __init__(self, context: str | None, name: str | None) -> None:
        """In a pod it is that pod's cluster, so one `.marin.yaml` serves on a laptop and in the deployment."""
        settings = client.Configuration()
        try:
            if is_in_pod():
                config.load_incluster_config(settings)
                with open(_NAMESPACE_FILE) as file:
                    default = file.read().strip()
            else:
                files = os.environ.get("KUBECONFIG") or "~/.kube/config"
                config.load_kube_config(files, context, settings)
                merged = config.kube_config.KubeConfigMerger(files).config
                chosen = config.kube_config.KubeConfigLoader(merged, active_context=context).current_context
                default = chosen["context"].get("namespace", "default")
        except config.ConfigException as error:
            which = f"the context {context}" if context else "a context"
            raise MarinError(f"cannot use {which} of your kubeconfig: {error}") from None
        settings.retries = False
        self.name, self.host = name or default, settings.host
        connection = client.ApiClient(settings)
        self._apis = {
            "job": client.BatchV1Api(connection),
            "review": client.AuthorizationV1Api(connection),
            **dict.fromkeys(("pod", "secret"), client.CoreV1Api(connection)),
        }

    def create(self, body: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """Names are unique, so one that is taken means that an earlier try arrived after all."""
        kind = body["kind"].lower()
        created = self._call("create", kind, self.name, body, tolerate=409, field_validation="Strict", **options)
        return created or (self._call("read", kind, body["metadata"]["name"], self.name) if kind == "job" else {})

    def list(self, kind: str, labels: Mapping[str, str]) -> list[dict[str, Any]]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return self._call("list", kind, self.name, label_selector=selector)["items"]

    def delete(self, kind: str, name: str) -> None:
        self._call("delete", kind, name, self.name, tolerate=404, propagation_policy="Background")

    def allows(self, verb: str, kind: str) -> bool:
        """Every user may ask this about themselves, and nothing is stored."""
        group = "batch" if kind == "job" else ""
        attributes = {"namespace": self.name, "verb": verb, "group": group, "resource": f"{kind}s"}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        }
        method = self._apis["review"].create_self_subject_access_review
        return self._send("review your rights", method, review)["status"]["allowed"]

    def _call(self, verb: str, kind: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        method = getattr(self._apis[kind], f"{verb}_namespaced_{kind}")
        return self._send(f"{verb} a {kind}", method, *arguments, **options)

    def _send(
        self, action: str, method: Callable[..., Any], *arguments: Any, tolerate: int = 0, **options: Any
    ) -> dict[str, Any]:
        options |= {"_preload_content": False, "_request_timeout": _TIMEOUT_SECONDS}
        try:
            return retrying(_is_retryable, attempts=5)(lambda: json.loads(method(*arguments, **options).data))
        except urllib3.exceptions.HTTPError as error:
            cause = str(error).rpartition(": ")[2]
        except client.ApiException as error:
            if tolerate and error.status == tolerate and not _is_retryable(error):
                return {}
            cause = _explain(error)
            if not _is_retryable(error):
                advice = ". Log in again, or renew the kubeconfig's credentials." * (error.status == 401)
                raise MarinError(f"Kubernetes refused to {action} in {self.name}: {cause}{advice}") from None
            if error.status == 409:
                raise Unavailable(f"Kubernetes is too busy to {action} in {self.name}: {cause}") from None
        raise Unavailable(f"cannot reach Kubernetes at {self.host}: {cause}")


def _is_retryable(error: Any) -> bool:
    """Anything but a refusal. An error of the connection has no status."""
    if not isinstance(error, client.ApiException | urllib3.exceptions.HTTPError):
        return False
    status = getattr(error, "status", None) or 500
    if status == 409:  # Also when two requests update a ResourceQuota at once, and then nothing was created.
        return _status_field(error, "reason") != "AlreadyExists"
    return status >= 500 or status == 429


def _explain(error: Any) -> str:
    return redacted_start(_status_field(error, "message") or str(error.reason), 1000)


def _status_field(error: Any, name: str) -> str | None:
    try:
        return json.loads(error.body)[name]
    except (TypeError, ValueError, KeyError):
        return None
