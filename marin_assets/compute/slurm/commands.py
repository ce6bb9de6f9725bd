"""Slurm's commands, and what they print."""

import os
import re
import shutil
import subprocess
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from marin_assets.errors import MarinError, Unavailable

ENDED_STATES = frozenset(
    ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
)

_TIMEOUT_SECONDS = 120
_OUTAGE = re.compile("Unable to contact slurm controller|Socket timed out|Zero Bytes|standby mode|Connection refused")
_CLIENT_VARIABLES = (
    "PATH",
    "HOME",
    "USER",
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "KRB5CCNAME",
)
_FIELDS = ("ArrayJobID", "ArrayTaskID", "State", "exit_code", "Name", "Comment", "Reason", "Partition", "Account")


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    """A job, or one task of an array."""

    id: str
    task: int = 0
    state: str
    wait_status: int = 0
    name: str = ""
    tags: Mapping[str, str]
    """What we wrote into its comment."""
    reason: str = ""
    partition: str = ""
    """While it is pending, all that it may run in, with commas."""
    account: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED_STATES


def run_command(*command: str, script: str = "", variables: Mapping[str, str] | None = None) -> str:
    """Returns its output. It sees few of this shell's variables, since others would change what it does or prints."""
    if not shutil.which(command[0]):
        raise MarinError(f"Slurm's `{command[0]}` is not on the PATH. Run this on the cluster's login node.")
    environment = {name: os.environ[name] for name in _CLIENT_VARIABLES if name in os.environ} | dict(variables or {})
    try:
        # In a session of its own, Ctrl-C cannot end it between making a job and printing the job's id.
        done = subprocess.run(
            command,
            input=script,
            env=environment,
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"Slurm's `{command[0]}` gave no answer in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        causes = [line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines()]
        cause = "; ".join(filter(None, causes)) or f"exit status {done.returncode}"
        raise (Unavailable if _OUTAGE.search(cause) else MarinError)(f"Slurm's `{command[0]}` says: {cause}")
    return done.stdout


def submit(options: Sequence[str], script: str, variables: Mapping[str, str]) -> str:
    """Returns the job's id. The job's environment is `variables`, which stay off every command line."""
    output = run_command("sbatch", "--parsable", "--export=ALL", *options, script=script, variables=variables)
    if not (match := re.search(r"^([0-9]+)(;.*)?$", output, re.MULTILINE)):
        raise MarinError(f"Slurm's `sbatch` printed no job id, but: {output.strip()}")
    return match[1]


def comment_option(tags: Mapping[str, str]) -> str:
    return f"--comment={urllib.parse.urlencode(tags, safe='/:')}"


def own_jobs(name: str = "") -> list[SlurmJob]:
    """This user's jobs, or those of one name. Those that ended stay for five minutes or so."""
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}"]
    options += [f"--Format={','.join(f'{field}:|' for field in _FIELDS)}", *([f"--name={name}"] if name else [])]
    rows = [line.split("|")[:-1] for line in run_command("squeue", *options).splitlines()]
    return [_job(*row) for row in rows if len(row) == len(_FIELDS) and row[0].isdecimal()]


def _job(
    id: str, task: str, state: str, status: str, name: str, comment: str, reason: str, partition: str, account: str
) -> SlurmJob:
    return SlurmJob(
        id=id,
        task=int(task) if task.isdecimal() else 0,
        state=state,
        wait_status=_wait_status(status),
        name=name,
        tags=dict(urllib.parse.parse_qsl(comment)),
        reason=reason,
        partition=partition,
        account="" if account == "(null)" else account,
    )


def _wait_status(text: str) -> int:
    """From the number itself, or from `exit:signal`."""
    if match := re.fullmatch(r"([0-9]+):([0-9]+)", text):
        return int(match[1]) << 8 | int(match[2])
    return int(text) if text.isdecimal() else 0


def recorded_job(job_id: str) -> SlurmJob | None:
    """From the accounting database, which many clusters lack, and which may be late."""
    try:
        output = run_command("sacct", "--noheader", "--parsable2", "-X", "--format=State,ExitCode", f"--jobs={job_id}")
    except MarinError:
        return None
    match = re.match(r"([A-Z_]+).*\|([0-9]+:[0-9]+)", output)
    return match and SlurmJob(id=job_id, state=match[1], wait_status=_wait_status(match[2]), tags={})


def cancel(name: str) -> None:
    """By name, which also finds a job whose `sbatch` never answered."""
    run_command("scancel", "--quiet", f"--user={os.getuid()}", f"--name={name}")


def max_array_size() -> int:
    match = re.search(r"^MaxArraySize\s*=\s*([0-9]+)", run_command("scontrol", "show", "config"), re.MULTILINE)
    return int(match[1]) if match else 0
