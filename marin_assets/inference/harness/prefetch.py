"""Loading tasks only so that their datasets are in the store.

That takes a process of its own: the harness runs the tasks' code, and we redirect its output and seed its generators.
"""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from marin_assets.errors import MarinError
from marin_assets.inference.harness.suite import DefinedTask, Suite
from marin_assets.inference.harness.task_data import TaskData


def prefetch_tasks(tasks: Sequence[DefinedTask], cache: str) -> None:
    request = json.dumps({"tasks": list(map(dataclasses.asdict, tasks)), "cache": cache})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", "-m", __name__]
    ended = subprocess.run(command, input=request, env=environment, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise MarinError(ended.stderr.strip() or f"fetching the tasks ended with status {ended.returncode}")


def _main() -> None:
    request = json.load(sys.stdin)
    try:
        Suite([DefinedTask(**task) for task in request["tasks"]], sys.maxsize, None, None, TaskData(request["cache"]))
    except MarinError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
