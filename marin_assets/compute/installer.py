"""Installing a project's dependencies where its code is about to run."""

import importlib.metadata
import os
import site
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterable, Sequence

from packaging.requirements import InvalidRequirement, Requirement

from marin_assets.errors import Interrupted, MarinError

_TIMEOUT_SECONDS = 1800
_REPORTED_LINES = 25  # of each end of pip's output, where it names the package and the cause


def is_satisfied(lines: Iterable[str]) -> bool:
    try:
        return all(
            (each.marker and not each.marker.evaluate())
            or (not (each.url or each.extras) and each.specifier.contains(importlib.metadata.version(each.name), True))
            for each in map(Requirement, lines)
        )
    except (InvalidRequirement, importlib.metadata.PackageNotFoundError):
        return False


def install_in_overlay(lines: Sequence[str], folder: str, should_stop: Callable[[], bool]) -> str:
    """Install into a new environment that also sees this one, which stays as it is. Returns its site-packages."""
    packages = os.path.join(folder, "lib", f"python{sys.version_info[0]}.{sys.version_info[1]}", "site-packages")
    venv.create(folder, symlinks=True)
    with open(os.path.join(packages, "parent.pth"), "w") as file:
        file.writelines(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    with open(listing := os.path.join(folder, "requirements.txt"), "w", encoding="utf-8") as file:
        file.write("\n".join(lines))
    pip = [os.path.join(folder, "bin", "python"), "-P", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*pip, "-r", listing], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                if should_stop():
                    raise Interrupted
                if time.monotonic() > deadline:
                    raise MarinError(
                        f"installing the project's dependencies took over {_TIMEOUT_SECONDS // 60} minutes"
                    )
                time.sleep(0.1)
        finally:
            process.kill()
        if process.wait():
            log.seek(0)
            output = log.read().decode(errors="replace").strip().splitlines()
            if len(output) > 2 * _REPORTED_LINES:
                output[_REPORTED_LINES:-_REPORTED_LINES] = ["[...]"]
            raise MarinError("the project's dependencies could not be installed:\n" + "\n".join(output))
    return packages
