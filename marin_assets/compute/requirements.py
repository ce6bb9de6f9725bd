"""The packages that a worker on another machine needs, at the versions that this machine has."""

import importlib.metadata
import json
import os
import re
import site
import subprocess
import sys
import tomllib
import urllib.parse
import venv
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from marin_assets.errors import MarinError

_OWN_NAME = "marin-assets"


def _installed(name: str) -> tuple[str | None, dict[str, Any]]:
    """The version that an index would have, if any, and what pip noted of where the package came from."""
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None, {}
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return None if origin else distribution.version.partition("+")[0], origin


def own_requirements(extras: Sequence[str]) -> list[Requirement]:
    """What marin-assets itself needs in a worker on Linux, which is all but Dagster."""
    wanted = []
    for requirement in map(Requirement, importlib.metadata.requires(_OWN_NAME) or ()):
        marker, requirement.marker = requirement.marker, None
        applies = not marker or any(marker.evaluate({"extra": e, "sys_platform": "linux"}) for e in ("", *extras))
        if applies and not requirement.name.startswith("dagster"):
            wanted.append(requirement)
    return wanted


def installed_versions() -> list[str]:
    names = {canonicalize_name(each.name) for each in importlib.metadata.distributions() if each.name}
    return [f"{name}=={version}" for name in sorted(names) if (version := _installed(name)[0])]


def project_requirements(root: str, platform: str) -> tuple[list[str], list[str]]:
    """The lines of a requirements file for a project, with its extra for the platform, and the files that they name."""
    lines, files = [], []
    # A worker's image has these, built for its hardware.
    provided = {canonicalize_name(each.name) for each in own_requirements(["gcs", "s3"])} | {"jaxlib"}
    for line in _declared(root, platform):
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            is_project_itself = re.fullmatch(r"(-e\s+)?\./?(\[.*\])?", line)
            lines += [] if is_project_itself else [line]
            continue
        name, (version, origin) = canonicalize_name(requirement.name), _installed(requirement.name)
        if name == _OWN_NAME or origin.get("dir_info", {}).get("editable"):
            continue  # It travels as source.
        if "vcs_info" in origin:
            requirement.url = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
            requirement.url += f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        elif "archive_info" in origin:
            requirement.url = origin["url"]
        elif version and name not in provided and requirement.specifier.contains(version, prereleases=True):
            requirement.specifier = Requirement(f"{name}=={version}").specifier
        if requirement.url:
            requirement.specifier = Requirement(name).specifier
        if requirement.url and requirement.url.startswith("file://"):
            files.append(urllib.parse.unquote(urllib.parse.urlsplit(requirement.url).path))
        lines.append(str(requirement))
    return lines, files


def _declared(root: str, platform: str) -> Iterator[str]:
    if os.path.isfile(path := os.path.join(root, "pyproject.toml")):
        try:
            project = tomllib.loads(_read_text(path)).get("project", {})
        except tomllib.TOMLDecodeError as error:
            raise MarinError(f"{path}: {error}") from None
        if project.get("name") == _OWN_NAME:
            return
        yield from project.get("dependencies", ())
        yield from project.get("optional-dependencies", {}).get(platform, ())
        if "dependencies" in project:
            return
    if os.path.isfile(path := os.path.join(root, "requirements.txt")):
        for line in _read_text(path).replace("\\\n", " ").splitlines():
            # Hashes go too: pip takes them for all lines or for none.
            yield from filter(None, [re.sub(r"(^|\s)#.*|\s--hash=\S+", "", line).strip()])


def _read_text(path: str) -> str:
    with open(path, "rb") as file:
        raw = file.read()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n")


def is_satisfied(lines: Iterable[str]) -> bool:
    try:
        return all(
            (each.marker and not each.marker.evaluate())
            or (not (each.url or each.extras) and each.specifier.contains(importlib.metadata.version(each.name), True))
            for each in map(Requirement, lines)
        )
    except (InvalidRequirement, importlib.metadata.PackageNotFoundError):
        return False


def install_on_top(lines: Sequence[str], project: str, mirror: str, folder: str) -> str:
    """Install into a new environment that also sees this one, which stays as it is. Returns its site-packages.

    `mirror` is where the files of the machine that wrote the lines are now.
    """
    packages = os.path.join(folder, "lib", f"python{sys.version_info[0]}.{sys.version_info[1]}", "site-packages")
    if not os.path.isdir(packages):
        venv.create(folder, symlinks=True)
        with open(os.path.join(packages, "parent.pth"), "w") as file:
            file.writelines(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    listing = os.path.join(project, ".marin-requirements.txt")
    with open(listing, "w", encoding="utf-8") as file:
        file.writelines(line.replace("file:///", f"file://{urllib.parse.quote(mirror)}/") + "\n" for line in lines)
    command = [os.path.join(folder, "bin", "python"), "-P", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    ended = subprocess.run([*command, "-r", listing], cwd=project, capture_output=True, stdin=subprocess.DEVNULL)
    if ended.returncode:
        last_lines = ended.stderr.decode(errors="replace").strip().splitlines()[-5:]
        raise MarinError("the project's dependencies could not be installed:\n" + "\n".join(last_lines))
    return packages
