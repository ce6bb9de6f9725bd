"""A real one-node Kubernetes: etcd, API server, controllers, scheduler, containerd and kubelet. Only for the sandbox.

No image can be pulled or built here. The stand-in for ours is BusyBox, and the runtime mounts this checkout and its
Python into every container, so that manifests run as they are.
"""

import contextlib
import hashlib
import io
import json
import os
import secrets
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from marin_assets_tests.cluster.rig import sandbox
from marin_assets_tests.cluster.rig.programs import DEBIAN, program, search_path
from marin_assets_tests.cluster.rig.servers import running
from marin_assets_tests.support.project import BIN, CHECKOUT, wait_until

GATEWAY, API = "10.88.0.1", "10.96.0.1"
"""Both are addresses of the sandbox's own bridge, which has no route out."""

# The kubelet insists on these values, which are the whole machine's. It is shown files that have them.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_QUIET = ("NO_GCE", "GCSFS_", "AWS_EC2", "JAX_PLATFORMS", "TPU_", "DAGSTER_DISABLE", "HF_HUB_DISABLE", "WANDB_")
_COMPILER = ("XLA_", "OMP_")  # So that a pod computes the same bits as a process beside the node.


def run(name, *arguments, stdin=None):
    ended = subprocess.run([program(name), *map(str, arguments)], input=stdin, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout.decode()


def succeeds(*command):
    with contextlib.suppress(AssertionError):
        run(*command)
        return True


class Node(contextlib.ExitStack):
    def __init__(self, folder):
        assert os.environ.get(sandbox.INSIDE)
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "admin.json"

    def start(self):
        self._make_network()
        self._start_control_plane()
        self._prepare_kernel()
        self._start_runtime()
        self._start_kubelet()
        return self

    def kubectl(self, *arguments, stdin=None):
        content = stdin if isinstance(stdin, str | None) else json.dumps(stdin)
        options = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.folder / "cache", "-n", "marin"]
        return run("kubectl", *options, *arguments, stdin=content and content.encode())

    def items(self, kind, selector=""):
        return json.loads(self.kubectl("get", kind, "-l", selector, "-o", "json"))["items"]

    def write_kubeconfig(self, name, token):
        cluster = {"server": f"https://{API}", "certificate-authority": str(self.folder / "tls.crt")}
        content = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        return self._write(f"{name}.json", content)

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _serve(self, name, **flags):
        options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        environment = {"PATH": search_path()}
        self.enter_context(running([program(name), *options], self.folder / f"{name}.log", env=environment))

    def _make_network(self):
        socket.sethostname("node")
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "cni0", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        for address in (f"{GATEWAY}/24", f"{API}/32"):
            run("ip", "address", "add", address, "dev", "cni0")
        for folder in ("/run", "/var/lib", "/var/log"):
            run("mount", "-t", "tmpfs", "tmpfs", folder)
        run("mount", "--bind", self._write("hosts", "127.0.0.1 localhost node\n"), "/etc/hosts")
        run("mount", "--bind", self._write("resolv.conf", f"nameserver {GATEWAY}\n"), "/etc/resolv.conf")

    def _start_control_plane(self):
        key, certificate, token = self.folder / "tls.key", self.folder / "tls.crt", secrets.token_hex()
        names = ["-subj", "/CN=node", "-addext", f"subjectAltName=IP:{API}"]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names)
        self.write_kubeconfig("admin", token)
        self._serve("etcd", data_dir="/run/etcd")
        self._serve(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            bind_address=API,
            secure_port=443,
            advertise_address=GATEWAY,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/24",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            authorization_mode="RBAC",
            token_auth_file=self._write("tokens.csv", f"{token},admin,admin,system:masters\n"),
            service_account_issuer=f"https://{API}",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            kubelet_preferred_address_types="Hostname",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        )
        self._wait_for("get", "--raw", "/readyz")
        shared = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self._serve("kube-scheduler", **shared)
        self._serve("kube-controller-manager", root_ca_file=certificate, flex_volume_plugin_dir="/run/flex", **shared)

    def _wait_for(self, *arguments):
        wait_until(
            lambda: succeeds(
                "kubectl", "--kubeconfig", self.kubeconfig, "--cache-dir", self.folder / "cache", *arguments
            ),
            pause=0.5,
        )

    def _prepare_kernel(self):
        """Mounted anew, each hierarchy has the sandbox's own group as its root."""
        hierarchies = list(sandbox.hierarchies())
        run("mount", "-t", "tmpfs", "tmpfs", sandbox.CGROUPS)
        for name, controllers, _ in hierarchies:
            (sandbox.CGROUPS / name).mkdir()
            options = ["cgroup", "-o", controllers.replace("name=", "none,name=")] if controllers else ["cgroup2"]
            run("mount", "-t", *options, "cgroup", sandbox.CGROUPS / name)
        for name, value in _KERNEL_SETTINGS.items():
            run("mount", "--bind", self._write(f"kernel/{name}", f"{value}\n"), f"/proc/sys/{name}")
        run("mount", "--make-rshared", "/")

    def _start_runtime(self):
        addresses = {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": f"{API}/32", "gw": GATEWAY}]}
        plugin = {"type": "bridge", "bridge": "cni0", "ipam": addresses}
        self._write("cni/bridge.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin]})
        self._write("registries/_default/hosts.toml", 'server = "http://127.0.0.1:9"\n')
        runtime = f"""
            version = 2
            root = "/var/lib/containerd"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/pause:1"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{DEBIAN}/usr/lib/cni", conf_dir = "{self.folder}/cni"}}
            registry = {{config_path = "{self.folder}/registries"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{self.folder}/spec.json"
        """
        self._write("spec.json", _base_spec())
        self._serve("containerd", config=self._write("containerd.toml", runtime))
        wait_until(lambda: succeeds("ctr", "version"), pause=0.2)
        variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_QUIET + _COMPILER)]
        ours = {"User": "1000", "WorkingDir": "/tmp", "Env": [f"PATH={BIN}:/usr/bin:/bin", "HOME=/tmp", *variables]}
        images = {"localhost/pause:1": {"Entrypoint": ["/bin/sleep", "1000000"]}, "marin-assets:cpu": ours}
        for name, settings in images.items():
            run("ctr", "-n", "k8s.io", "images", "import", "-", stdin=_image(name, settings))

    def _start_kubelet(self):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [GATEWAY],
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "evictionHard": {"memory.available": "100Mi"},
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/run/flex",
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            **dict.fromkeys(("failCgroupV1", "failSwapOn", "makeIPTablesUtilChains"), False),
        }
        self._serve(
            "kubelet", config=self._write("kubelet.json", settings), kubeconfig=self.kubeconfig, node_ip=GATEWAY
        )
        self._wait_for("wait", "--for=condition=Ready", "node/node", "--timeout=1s")


def _base_spec():
    spec = json.loads(run("ctr", "oci", "spec"))
    folders = dict.fromkeys(map(str, ["/usr", sys.base_prefix, CHECKOUT, sys.prefix]))
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["mounts"] += [
        {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]} for path in folders
    ]
    return spec


def _tar(files, links=(), folders=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name in folders:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(entry)
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name, target in dict(links).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return content.getvalue()


def _image(name, settings):
    files = {"bin/busybox": Path(program("busybox")).read_bytes(), "etc/passwd": b"marin:x:1000:1000::/tmp:/bin/sh\n"}
    files["etc/group"] = b"marin:x:1000:\n"
    links = {"bin/sh": "busybox", "bin/sleep": "busybox", "lib": "usr/lib", "lib64": "usr/lib64"}
    layer = _tar(files, links, ["tmp", "bin", "etc"])
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    return _tar(
        {"layer.tar": layer, "config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    )
