"""Runs a command in namespaces and cgroups of its own, where it can start a kubelet and reach nothing outside.

Everything that the command starts ends with it. Where that cannot be arranged, the command runs as it is, and the tests
that need pods skip.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from marin_assets_tests.cluster.rig.programs import why_no_pods

INSIDE = "TEST_IN_SANDBOX"
CGROUPS = Path("/sys/fs/cgroup")


def hierarchies():
    """For each mounted hierarchy that a kubelet needs: its folder's name, its controllers, and this process's group."""
    wanted = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "name=systemd", ""}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = controllers.removeprefix("name=") or "unified"
        if wanted.issuperset(controllers.split(",")) and (CGROUPS / name).is_dir():
            yield name, controllers, group.lstrip("/")


def run_isolated(command):
    # Below the groups that this process is in, so that pods stay within its limits.
    groups = [CGROUPS / name / group / f"marin-test-{os.getpid()}" for name, _, group in hierarchies()]
    for group in groups:
        group.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())
        # The whole node would count as one process beside other tests, and its small pods would starve.
        if (group / "cpu.shares").exists():
            (group / "cpu.shares").write_text(str(4 * 1024))

    def join_groups():
        for group in groups:
            (group / "cgroup.procs").write_text(str(os.getpid()))

    spaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
    # As the first process, a shell adopts and reaps the container shims.
    first = ["sh", "-c", '"$@"; exit $?', "sh"]
    try:
        environment = {**os.environ, INSIDE: "1"}
        return subprocess.call(["unshare", *spaces, *first, *command], preexec_fn=join_groups, env=environment)
    finally:
        time.sleep(1)
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)


if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:]) if why_no_pods() else run_isolated(sys.argv[1:]))
