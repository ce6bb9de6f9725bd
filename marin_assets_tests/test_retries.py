"""The retry policy, and how its callers use it."""

import http.server
import json
import socket
import types

import httpx2
import pytest
import urllib3

from marin_assets import MarinError
from marin_assets.data.curation.labels import Endpoint
from marin_assets.errors import Unavailable
from marin_assets.retries import retrying
from marin_assets.storage.remote_calls import call_remote
from marin_assets_tests.cluster.rig.servers import reply, serving


def failing(*errors):
    """A function that raises each error in turn, and then returns "done"."""
    remaining = list(errors)

    def call():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return call


def rate_limit(retry_after):
    response = httpx2.Response(429, headers={"Retry-After": retry_after})
    return httpx2.HTTPStatusError("busy", request=None, response=response)


def test_waits_double_up_to_a_limit_and_the_last_error_is_raised():
    waits = []
    with pytest.raises(OSError, match="7"):
        retrying(lambda error: True, attempts=8, sleep=waits.append)(failing(*map(OSError, range(20))))
    assert [wait - 0.125 for wait in waits] == pytest.approx([0.5, 1, 2, 4, 8, 10, 10], abs=0.125)


@pytest.mark.parametrize(("header", "seconds"), [("30", 30), ("9999", 120), ("soon", 0.5), ("0", 0.5)])
def test_retry_after_lengthens_a_wait(header, seconds):
    waits = []
    assert retrying(lambda error: True, sleep=waits.append)(failing(rate_limit(header))) == "done"
    assert waits == [pytest.approx(seconds, abs=0.25)]


@pytest.mark.parametrize("error", [KeyError(), KeyboardInterrupt(), rate_limit("100")])
def test_a_final_error_an_interrupt_and_a_wait_past_the_deadline_are_not_retried(error):
    with pytest.raises(type(error)):
        retrying(lambda error: not isinstance(error, KeyError), seconds=90)(failing(error))


def test_a_bucket_is_retried_only_once_it_has_answered():
    url = "s3://user:password@only-in-this-test/file"
    with pytest.raises(OSError, match=r"^s3://only-in-this-test/file: reset$"):
        call_remote(url, failing(ConnectionError("reset")))
    with pytest.raises(FileNotFoundError):
        call_remote(url, failing(FileNotFoundError()))
    assert call_remote(url, failing(ConnectionError("reset"))) == "done"


@pytest.fixture
def refusing_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_a_label_endpoint_that_never_answered_gets_three_attempts(refusing_url, monkeypatch):
    endpoint, waits = Endpoint(refusing_url, 1), []
    monkeypatch.setattr(endpoint._stopping, "wait", waits.append)
    with pytest.raises(MarinError, match="keeps failing"):
        endpoint.ask_all([{}], print)
    assert len(waits) == 2


def test_kubernetes_outages_are_retried_and_refusals_are_not(project, monkeypatch):
    from kubernetes.client import ApiException

    from marin_assets.compute.kubernetes.api import Namespace

    config = """
        current-context: a
        contexts: [{name: a, context: {cluster: a}}]
        clusters: [{name: a, cluster: {server: "http://127.0.0.1:1"}}]
    """
    monkeypatch.setenv("KUBECONFIG", str(project.write("kubeconfig", config)))
    monkeypatch.setattr("tenacity.wait_exponential.__call__", lambda self, state: 0)
    namespace = Namespace(None, "mine")

    def delete_after(*errors):
        call = failing(*errors)
        answer = types.SimpleNamespace(
            delete_namespaced_job=lambda *_, **__: call() and types.SimpleNamespace(data="{}")
        )
        monkeypatch.setitem(namespace._apis, "job", answer)
        namespace.delete("job", "a")

    delete_after(ApiException(503), urllib3.exceptions.ProtocolError(), ApiException(429), ApiException(404))
    with pytest.raises(MarinError, match="refused to delete a job in mine: Forbidden"):
        delete_after(ApiException(403, "Forbidden"))
    with pytest.raises(Unavailable, match=r"cannot reach Kubernetes at .*: Overloaded"):
        delete_after(*[ApiException(503, "Overloaded")] * 5)


@pytest.mark.parametrize("kind", ["Job", "Secret"])
def test_kubernetes_conflicts_are_retried_unless_the_object_exists(project, monkeypatch, kind):
    from marin_assets.compute.kubernetes.api import Namespace

    reasons, stored = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if reason := reasons.pop() if reasons else stored and "AlreadyExists":
                return reply(self, 409, {"kind": "Status", "code": 409, "reason": reason, "message": f"({reason})"})
            stored.append(body)
            return reply(self, 201, body)

        def do_GET(self):
            reply(self, *((200, stored[0]) if stored else (404, {"kind": "Status", "reason": "NotFound"})))

        def log_message(self, *_):
            pass

    monkeypatch.setattr("tenacity.wait_exponential.__call__", lambda self, state: 0)
    with serving(Handler) as address:
        config = {"current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a"}}]}
        config["clusters"] = [{"name": "a", "cluster": {"server": f"http://{address}"}}]
        monkeypatch.setenv("KUBECONFIG", str(project.write("kubeconfig", json.dumps(config))))
        namespace, body = Namespace(None, "mine"), {"kind": kind, "metadata": {"name": "a"}}
        reasons += ["Conflict"] * 7
        with pytest.raises(Unavailable, match=rf"too busy to create a {kind.lower()} in mine: \(Conflict\)"):
            namespace.create(body)
        assert namespace.create(body) == body
        assert namespace.create(body) == (body if kind == "Job" else {})
    assert stored == [body]
