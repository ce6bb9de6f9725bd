"""A strict fake of the Cloud TPU API and Secret Manager, for the real clients. They validate nothing, so it does."""

import contextlib
import http.server
import json
import re
import threading
import time
import urllib.parse
import uuid
from dataclasses import dataclass, field

from google.cloud import secretmanager_v1, tpu_v2

from marin_assets_tests.cluster.rig.servers import reply, serving
from marin_assets_tests.cluster.rig.tpu_vm import WORKER_TOKEN, Vm

PROJECT = "projects/made-up"
# Each type's runtime version and its VMs in a slice.
TYPES = {"v4-16": ("tpu-ubuntu2204-base", 2), "v6e-1": ("v2-alpha-tpuv6e", 1), "v6e-4": ("v2-alpha-tpuv6e", 1)}
ZONES = {"us-central1-a": ["v4-16", "v6e-1"], "us-central1-b": ["v4-16", "v6e-1"], "europe-west4-a": ["v6e-4"]}

_STATUSES = {
    400: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    429: "RESOURCE_EXHAUSTED",
}
_ID = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


class Refusal(Exception):
    pass


@dataclass
class Resource:
    name: str
    request: tpu_v2.QueuedResource
    request_id: str
    state: str = "ACCEPTED"
    since: float = field(default_factory=time.monotonic)
    error: dict | None = None
    nodes: dict = field(default_factory=dict)

    @property
    def zone(self):
        return self.name.split("/")[3]

    @property
    def spec(self):
        return self.request.tpu.node_spec[0]

    def become(self, state):
        self.state, self.since = state, time.monotonic()

    def power_off(self):
        for vm in (vm for vms in self.nodes.values() for vm in vms):
            vm.power_off()


class TpuService:
    """Knobs: `full` and `queued` zones, `quota` in resources, `holds_provisioning`, `boots`, and the VMs' `cache`.

    `denied` is a pattern for the requests, as "METHOD name", that the caller has no right to make. In the zones
    of `refusing`, a creation fails with that code: an HTTP status at once, or an RPC code in its operation.
    """

    def __init__(self, folder, cache):
        self.resources, self.secrets, self.created, self.deleted_by, self.violations = {}, {}, [], {}, []
        self.full, self.queued, self.quota, self.holds_provisioning, self.boots = set(), set(), 8, False, True
        self.refused_deletes, self.denied, self.refusing = 0, None, {}
        self._folder, self.cache, self._operations, self._requests = folder, cache, {}, 0
        self._lock, self._stopped, self._stack = threading.RLock(), threading.Event(), contextlib.ExitStack()

    def __enter__(self):
        service = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def answer(self):
                url, body = urllib.parse.urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
                caller = "worker" if self.headers["Authorization"] == f"Bearer {WORKER_TOKEN}" else "coordinator"
                try:
                    with service._lock:
                        content = service._route(
                            self.command, url.path, dict(urllib.parse.parse_qsl(url.query)), body, caller
                        )
                    reply(self, 200, content)
                except Refusal as refusal:
                    code, message = refusal.args
                    reply(self, code, {"error": {"code": code, "message": message, "status": _STATUSES.get(code)}})

            do_GET = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        self.url = "http://" + self._stack.enter_context(serving(Handler))
        threading.Thread(target=self._keep_advancing, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        with self._lock:
            for resource in self.resources.values():
                resource.power_off()
        self._stack.close()

    def states(self):
        with self._lock:
            return [resource.state for resource in self.resources.values()]

    def preempt(self):
        with self._lock:
            (resource,) = self.resources.values()
            resource.power_off()
            resource.become("SUSPENDED")

    def plant(self, name, labels, metadata, state="WAITING_FOR_RESOURCES"):
        """A slice that this store has no record of."""
        request = tpu_v2.QueuedResource(tpu={"node_spec": [{"node": {"labels": labels, "metadata": metadata}}]})
        full_name = f"{PROJECT}/locations/us-central1-a/queuedResources/{name}"
        self.resources[full_name] = Resource(full_name, request, "", state)

    def _require(self, condition, message):
        if not condition:
            self.violations.append(message)
            raise Refusal(400, message)

    def _route(self, method, path, query, body, caller):
        version, name = urllib.parse.unquote(path).lstrip("/").split("/", 1)
        self._require(name.startswith(PROJECT + "/"), f"another project: {name}")
        self._requests += caller == "coordinator"
        if caller == "coordinator" and self._requests % 23 == 0:
            raise Refusal(503, "The service is currently unavailable.")
        if caller == "worker":  # As deploy/tpu-vm/iam.sh has it.
            self._require(
                name.endswith(":access") or (method == "DELETE" and version == "v2"), f"a worker asked for {name}"
            )
        if self.denied and re.search(self.denied, f"{method} {name}"):
            raise Refusal(403, f"Permission denied on '{name}'")
        if version == "v1":
            return self._secret_manager(method, name, query, body)
        name, _, action = name.partition(":")
        match [method, *name.split("/")[2:]]:
            case ["GET", "locations"]:
                zones, start = list(ZONES), int(query.get("pageToken", 0))
                more = {"nextPageToken": str(start + 2)} if zones[start + 2 :] else {}
                return {"locations": [{"locationId": zone} for zone in zones[start : start + 2]], **more}
            case ["GET", "locations", zone, "acceleratorTypes", kind] if kind in ZONES.get(zone, ()):
                return {"name": name, "type": kind}
            case ["GET", "locations", _, "operations", _] if name in self._operations:
                return self._operations[name]()
            case ["POST", "locations", zone, "queuedResources"]:
                return self._create(zone, query, body)
            case ["GET", "locations", zone, "queuedResources"]:
                return {"queuedResources": [_describe(each) for each in self.resources.values() if each.zone == zone]}
            case ["GET", "locations", _, "queuedResources", _] if name in self.resources:
                return _describe(self.resources[name])
            case ["DELETE", "locations", _, "queuedResources", _] if name in self.resources:
                return self._delete(self.resources[name], query, caller)
            case [_, "locations", _, "nodes", _]:
                for resource in (each for each in self.resources.values() if name in each.nodes):
                    if action != "getGuestAttributes":
                        return {"name": name, "state": "READY" if resource.state == "ACTIVE" else "PREEMPTED"}
                    values = [value for vm in resource.nodes[name] for value in vm.guest_attributes.values()]
                    if values:
                        return {"guestAttributes": [{"queryValue": {"items": [{"value": value}]}} for value in values]}
        raise Refusal(404, f"Resource '{name}' was not found")

    def _operation(self, zone, outcome):
        name = f"{PROJECT}/locations/{zone}/operations/{uuid.uuid4().hex}"
        self._operations[name] = lambda: {"name": name, **outcome()}
        return {"name": name}

    def _create(self, zone, query, body):
        request = tpu_v2.QueuedResource.from_json(body)
        name = f"{PROJECT}/locations/{zone}/queuedResources/{query['queuedResourceId']}"
        self._validate(zone, query, request)
        if code := self.refusing.get(zone):
            message = f"User does not have permission to submit requests into this queue in location {zone}."
            if code >= 400:
                raise Refusal(code, message)
            return self._operation(zone, lambda: {"done": True, "error": {"code": code, "message": message}})
        if name in self.resources and self.resources[name].request_id != query["requestId"]:
            raise Refusal(409, f"{name} already exists")
        if name not in self.resources:
            if len(self.resources) >= self.quota:
                raise Refusal(429, f"Quota 'TPUV4sPerProjectPerZone' exhausted. Limit {self.quota} in zone {zone}")
            self.resources[name] = Resource(name, request, query["requestId"])
            self.created.append(self.resources[name])
        resource = self.resources[name]
        created = {"response": {"@type": "type.googleapis.com/google.cloud.tpu.v2.QueuedResource", "name": name}}
        return self._operation(
            zone, lambda: {"done": True, **({"error": resource.error} if resource.error else created)}
        )

    def _validate(self, zone, query, request):
        self._require(_ID.fullmatch(query["queuedResourceId"]), "bad queued_resource_id")
        self._require(re.fullmatch(r"[0-9a-f-]{36}", query.get("requestId", "")), "request_id is no UUID")
        self._require(len(request.tpu.node_spec) == 1, "one node_spec is needed")
        spec, node = request.tpu.node_spec[0], request.tpu.node_spec[0].node
        self._require(spec.parent == f"{PROJECT}/locations/{zone}", "the node is in another zone")
        self._require(_ID.fullmatch(spec.node_id or spec.multislice_params.node_id_prefix + "-0"), "bad node id")
        self._require(spec.node_id or spec.multislice_params.node_count > 1, "multislice needs two nodes or more")
        self._require(node.accelerator_type in ZONES[zone], f"{zone} has no {node.accelerator_type}")
        self._require(node.runtime_version == TYPES[node.accelerator_type][0], "wrong runtime version")
        for key, value in node.labels.items():
            self._require(
                re.fullmatch(r"[a-z][\w-]{0,62}=[\w-]{0,63}", f"{key}={value}") and value == value.lower(), key
            )
        for key, value in node.metadata.items():
            self._require(
                re.fullmatch(r"[\w-]{1,128}", key) and len(value.encode()) <= 256 << 10, f"bad metadata {key}"
            )

    def _delete(self, resource, query, caller):
        if resource.state == "PROVISIONING":
            self.refused_deletes += 1
            raise Refusal(400, "DeleteQueuedResource is not supported when state is PROVISIONING")
        self._require(resource.state != "ACTIVE" or query.get("force") == "true", "an ACTIVE resource needs force")
        if resource.state != "DELETING":
            resource.become("DELETING")
            self.deleted_by[resource.name] = caller
        return self._operation(resource.zone, lambda: {"done": False})

    def _secret_manager(self, method, name, query, body):
        if name.endswith("/secrets"):
            self._require(secretmanager_v1.Secret.from_json(body).ttl, "a secret that never expires")
            if (name := f"{name}/{query['secretId']}") in self.secrets:
                raise Refusal(409, f"{name} already exists")
            self.secrets[name] = None
            return {"name": name}
        secret = re.sub(r"(/versions/latest)?:.*", "", name)
        if secret not in self.secrets:
            raise Refusal(404, f"Secret [{secret}] not found")
        if method == "DELETE":
            del self.secrets[secret]
        elif name.endswith(":addVersion"):
            self.secrets[secret] = json.loads(body)["payload"]
        return {"payload": self.secrets[secret]} if name.endswith(":access") else {}

    def _keep_advancing(self):
        while not self._stopped.wait(0.05):
            with self._lock:
                for resource in list(self.resources.values()):
                    if time.monotonic() - resource.since > 0.5 and not self._stopped.is_set():
                        self._advance(resource)

    def _advance(self, resource):
        match resource.state:
            case "ACCEPTED" if resource.zone in self.full:
                resource.error = {"code": 8, "message": f'There is no more capacity in the zone "{resource.zone}"'}
                resource.become("FAILED")
            case "ACCEPTED":
                resource.become("WAITING_FOR_RESOURCES")
            case "WAITING_FOR_RESOURCES" if resource.zone not in self.queued:
                resource.become("PROVISIONING")
            case "PROVISIONING" if not self.holds_provisioning:
                self._boot(resource)
                resource.become("ACTIVE")
            case "DELETING":
                resource.power_off()
                del self.resources[resource.name]

    def _boot(self, resource):
        spec, several = resource.spec, resource.spec.multislice_params
        ids = {f"{several.node_id_prefix}-{index}": index for index in range(several.node_count)} or {
            spec.node_id: None
        }
        for node_id, index in ids.items():
            workers = range(TYPES[spec.node.accelerator_type][1] if self.boots else 0)
            resource.nodes[f"{spec.parent}/nodes/{node_id}"] = [
                Vm(self._folder / f"{node_id}-w{worker}", self.cache, spec.node.metadata, index, worker)
                for worker in workers
            ]


def _describe(resource):
    failed = {"failedData": {"error": resource.error}} if resource.state == "FAILED" else {}
    content = json.loads(tpu_v2.QueuedResource.to_json(resource.request))
    if resource.state in ("ACTIVE", "SUSPENDED"):  # Once it is provisioned, neither is echoed.
        for key in ("labels", "metadata"):
            del content["tpu"]["nodeSpec"][0]["node"][key]
    return content | {"name": resource.name, "state": {"state": resource.state, **failed}}
