"""Runs a command beside a real Slurm, in namespaces that reach nothing outside. All of it ends with the command.

The nodes n1 and n2 have two cores each, and n2 has two device files that Slurm takes for H100s. Jobs of the partition
`urgent` preempt those of `main`. The command and each node see one folder through mounts of their own, which keep
`flock` to themselves and cache attributes and missing files, as NFS may.

Where this cannot be arranged, the command runs as it is, and the tests that need Slurm skip.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from marin_assets_tests.cluster.rig.programs import search_path
from marin_assets_tests.support.project import wait_until

STATE = "TEST_SLURM_STATE"
LAG_SECONDS = 4

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "bindfs")
_NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={state}/munge
StateSaveLocation={state}/saved
SlurmctldPidFile={state}/slurmctld.pid
SlurmctldLogFile={state}/slurmctld.log
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
SlurmdLogFile={state}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MaxArraySize=4
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 Gres=gpu:nvidia_h100_80gb_hbm3:2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=600 PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""


def why_no_slurm():
    if sys.platform != "linux" or os.geteuid():
        return "a private Slurm needs root on Linux"
    if not all(shutil.which(name, path=search_path()) for name in _PROGRAMS):
        return "it needs Debian's slurmctld, slurmd, slurm-client, munge, iproute2 and bindfs"
    if subprocess.run(["unshare", *_NAMESPACES, "true"], capture_output=True).returncode:
        return "a private Slurm needs the right to make namespaces"
    return None if os.path.exists("/dev/fuse") else "the nodes' mounts need FUSE"


def slurm(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def mount_command(state, target):
    caching = ",".join(f"{kind}_timeout={LAG_SECONDS}" for kind in ("attr", "entry", "negative"))
    return ["bindfs", "-o", caching, f"{state}/disk", str(target)]


def _start(state):
    os.environ.update(PATH=search_path(), SLURM_CONF=f"{state}/slurm.conf")
    for name in ("saved", "n1", "n2", "disk", "shared"):
        (state / name).mkdir()
    (state / "slurm.conf").write_text(_SETTINGS.format(state=state))
    (state / "gres.conf").write_text(f"NodeName=n2 Name=gpu Type=nvidia_h100_80gb_hbm3 File={state}/gpu[0-1]\n")
    for number in range(2):
        os.mknod(state / f"gpu{number}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    (state / "key").touch(0o400)
    (state / "key").write_bytes(os.urandom(128))
    slurm("hostname", "localhost")
    slurm("ip", "link", "set", "lo", "up")
    slurm("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Slurm resolves no name without a second address.
    files = [f"--{name}-file={state}/munge.{name}" for name in ("pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--key-file={state}/key", f"--socket={state}/munge", *files], check=True)
    subprocess.run(["slurmctld"], check=True)
    mount = mount_command(state, state / "shared")
    for node in ("n1", "n2"):
        subprocess.run(["unshare", "--mount", "sh", "-c", f"{shlex.join(mount)} && slurmd -N {node}"], check=True)
    subprocess.run(mount, check=True)
    wait_until(lambda: slurm("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D") == "2", 60)


def main(command):
    if STATE in os.environ:
        _start(Path(os.environ[STATE]))
    elif not why_no_slurm():
        with tempfile.TemporaryDirectory(prefix="slurm-") as state:
            # As the first process, a shell reaps the daemons' children.
            inside = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", __spec__.name, *command]
            return subprocess.call(["unshare", *_NAMESPACES, *inside], env={**os.environ, STATE: state})
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
