"""Installs the servers that the cluster tests run, from conda-forge and Debian, into a cache folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "marin-assets", "test-programs")
DEBIAN = HOME / "deb" / "root"

_CONDA = {
    "services": ["minio-server", "postgresql", "shellcheck"],
    "k8s": ["kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-node=1.34", "etcd"],
}
_DEBIAN = ["containerd", "runc", "containernetworking-plugins", "busybox-static"]
_FOLDERS = [HOME / "services/bin", HOME / "k8s/bin", DEBIAN / "usr/bin", DEBIAN / "usr/sbin", DEBIAN / "bin"]


def search_path():
    return os.pathsep.join([*map(str, _FOLDERS), os.environ["PATH"], "/usr/sbin", "/sbin"])


def program(name):
    path = shutil.which(name, path=search_path())
    assert path, f"{name} is not installed. Run these tests with `make test-cluster`."
    return path


def why_no_pods():
    if sys.platform != "linux" or os.geteuid():
        return "pods need root on Linux"
    if not os.access("/sys/fs/cgroup/memory/cgroup.procs", os.W_OK):
        return "pods need writable version 1 cgroups"
    if subprocess.run(["unshare", "--net", "--mount", "--cgroup", "true"], capture_output=True).returncode:
        return "pods need the right to make namespaces"
    return None if shutil.which("apt-get") else "pods need Debian's containerd"


def install():
    if not shutil.which("micromamba"):
        sys.exit("The cluster tests install MinIO, Postgres and Kubernetes with micromamba. Install that first.")
    can_run_pods = why_no_pods() is None
    for name, packages in _CONDA.items():
        if not (HOME / name / "installed").exists() and (can_run_pods or name != "k8s"):
            command = ["micromamba", "create", "-q", "-y", "-p", HOME / name, "-c", "conda-forge", *packages]
            subprocess.run(command, check=True)
            (HOME / name / "installed").touch()
    if can_run_pods and not (DEBIAN / "installed").exists():
        DEBIAN.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "download", "-qq", *_DEBIAN], cwd=DEBIAN.parent, check=True)
        for package in DEBIAN.parent.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, DEBIAN], check=True)
        (DEBIAN / "installed").touch()


if __name__ == "__main__":
    install()
