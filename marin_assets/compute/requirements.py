"""The packages that a worker on another machine needs, at the versions that this machine has."""

import contextlib
import importlib.metadata
import json
import os
import pathlib
import re
import tomllib
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from marin_assets import storage
from marin_assets.errors import MarinError

_OWN_NAME = "marin-assets"


def _installed(name: str) -> tuple[str | None, dict[str, Any]]:
    """The version that an index would have, if any, and pip's record of where the package came from."""
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None, {}
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return None if origin else distribution.version.partition("+")[0], origin


def origin_of(name: str) -> str | None:
    """The URL to install a package from again, if it came from no index."""
    origin = _installed(name)[1]
    if "vcs_info" not in origin:
        return origin.get("url")
    url = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return url + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def _requirements_of(name: str, extras: Sequence[str]) -> Iterator[Requirement]:
    """Those that apply on Linux."""
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra, "sys_platform": "linux"}) for extra in ("", *extras)):
            yield requirement


def own_requirements(extras: Sequence[str]) -> list[Requirement]:
    """What marin-assets itself needs in a worker, which is all but Dagster."""
    return [each for each in _requirements_of(_OWN_NAME, extras) if not each.name.startswith("dagster")]


def installed_versions() -> list[str]:
    names = {canonicalize_name(each.name) for each in importlib.metadata.distributions() if each.name}
    return [f"{name}=={version}" for name in sorted(names) if (version := _installed(name)[0])]


@dataclass
class Dependencies:
    """What must reach another machine for a project's code to run there. All paths are absolute."""

    lines: list[str] = field(default_factory=list)
    """The lines of a requirements file."""
    files: list[str] = field(default_factory=list)
    projects: list[str] = field(default_factory=list)
    import_paths: list[str] = field(default_factory=list)

    def moved(self, folder: str) -> "Dependencies":
        """With every path moved below a folder."""
        lines = [line.replace("file:///", f"file://{urllib.parse.quote(folder)}/") for line in self.lines]
        paths = (self.files, self.projects, self.import_paths)
        return Dependencies(lines, *([folder + path for path in each] for each in paths))


class Resolver:
    """A package that came from a folder is on no index, so its files are sent. Its name could be someone else's."""

    def __init__(self, platform: str) -> None:
        self.needs, self._platform = Dependencies(), platform
        self._seen: set[str] = set()
        # A worker's image has these, built for its hardware.
        self._provided = {canonicalize_name(each.name) for each in own_requirements(["gcs", "s3"])} | {"jaxlib"}

    def add_project(self, root: str) -> None:
        if root in self.needs.projects:
            return
        self.needs.projects.append(root)
        settings = _read_pyproject(root)
        project = settings.get("project", {})
        if project.get("name") == _OWN_NAME:
            return
        uv_sources = set(map(canonicalize_name, settings.get("tool", {}).get("uv", {}).get("sources", {})))
        lines = [*project.get("dependencies", ()), *project.get("optional-dependencies", {}).get(self._platform, ())]
        if "dependencies" not in project and os.path.isfile(path := os.path.join(root, "requirements.txt")):
            self._add_requirements_file(path)
        for line in lines:
            self._add_entry("", line, root, uv_sources)

    def add_module(self, module: str) -> None:
        """Add the installed package that a module belongs to."""
        for name in importlib.metadata.packages_distributions().get(module.partition(".")[0], ()):
            self._add(Requirement(name))

    def _add_requirements_file(self, path: str) -> None:
        import pip_requirements_parser as parser

        self._seen.add(path)
        for entry in parser.preprocess(_read_text(path)):
            if isinstance(entry, parser.TextLine):  # Without its hashes: pip takes them for all lines or for none.
                for option, value in _options_of(re.sub(r"\s--hash[=\s]+\S+", "", entry.line).strip()):
                    self._add_entry(option, value, os.path.dirname(path))

    def _add_entry(self, option: str, value: str, folder: str, uv_sources: Collection[str] = ()) -> None:
        written = re.sub(r"^file:(//)?|\[.*\]$", "", value)
        path = os.path.normpath(os.path.join(folder, written))
        is_path = bool(written) and os.path.exists(path) and bool(option or re.search(r"^\.|/|\.whl$", written))
        if option == "--require-hashes" or (option == "--requirement" and path in self._seen):
            return
        if not is_path:
            try:
                self._add(Requirement(line := f"{option} {value}".strip()), uv_sources)
            except InvalidRequirement:
                self.needs.lines.append(line)
        elif option == "--requirement":
            self._add_requirements_file(path)
        elif os.path.isdir(path) and option in ("", "--editable"):
            self._add_folder(path)
        else:
            self.needs.files += [os.path.join(path, name).rstrip("/") for name in storage.list_files(path) or [""]]
            self.needs.lines.append(f"{option} {pathlib.Path(path).as_uri()}".strip())

    def _add_folder(self, folder: str) -> None:
        if _read_pyproject(folder).get("project", {}).get("name") != _OWN_NAME:
            self.add_project(folder)
            self.needs.import_paths += filter(os.path.isdir, [os.path.join(folder, "src"), folder])

    def _add(self, requirement: Requirement, uv_sources: Collection[str] = ()) -> None:
        name, (version, origin) = canonicalize_name(requirement.name), _installed(requirement.name)
        if name == _OWN_NAME or str(requirement) in self._seen:
            return None
        self._seen.add(str(requirement))
        url = origin_of(requirement.name) or requirement.url or ""
        path = urllib.parse.unquote(urllib.parse.urlsplit(url).path) if url.startswith("file:") else None
        if path and os.path.isdir(path) and (not origin or origin.get("dir_info", {}).get("editable")):
            return self._add_folder(path)
        if path and origin and not os.path.isfile(path):
            return self._add_installed_files(requirement)
        if url:
            requirement.url, requirement.specifier = url, SpecifierSet()
            self.needs.files += filter(None, [path])
        elif name in uv_sources and not version:
            raise MarinError(f"{name} comes from [tool.uv.sources] and is not installed here. Run `uv sync` first.")
        elif version and name not in self._provided and requirement.specifier.contains(version, prereleases=True):
            requirement.specifier = SpecifierSet(f"=={version}")
        return self.needs.lines.append(str(requirement))

    def _add_installed_files(self, requirement: Requirement) -> None:
        distribution = importlib.metadata.distribution(requirement.name)
        names = [name for name in map(str, distribution.files or ()) if not name.startswith("..")]
        self.needs.files += [str(distribution.locate_file(name)) for name in names if not name.endswith(".pyc")]
        self.needs.import_paths.append(str(distribution.locate_file("")))
        for each in _requirements_of(requirement.name, [self._platform, *requirement.extras]):
            self._add(each)


def _options_of(line: str) -> list[tuple[str, str]]:
    """Each long option of a requirements line with its value. A requirement is a value without an option."""
    import pip_requirements_parser as parser

    known = parser.build_parser().get_option(flag := re.sub(r"^(--[\w-]+|-\w).*", r"\1", line))
    if known is None:
        return [("", line)]  # A newer pip may know its option, or says what is wrong.
    with contextlib.suppress(parser.OptionParsingError, ValueError):
        _, options, unparsed = parser.get_line_parser()(line)
        given = {parser.OPT_BY_OPTIONS_DEST[name]: value for name, value in vars(options).items() if value}
        if not unparsed:
            lists = {
                name: value if isinstance(value, list) else ["" if value is True else value]
                for name, value in given.items()
            }
            return [(name, value) for name, values in lists.items() for value in values]
    return [(known.get_opt_string(), line.removeprefix(flag).lstrip("= \t"))]  # `pip freeze` does not quote its paths.


def _read_pyproject(root: str) -> dict[str, Any]:
    path = os.path.join(root, "pyproject.toml")
    try:
        return tomllib.loads(_read_text(path)) if os.path.isfile(path) else {}
    except tomllib.TOMLDecodeError as error:
        raise MarinError(f"{path}: {error}") from None


def _read_text(path: str) -> str:
    """Windows' shell writes UTF-16. Bytes of another encoding can stand only in comments."""
    raw = storage.read_bytes(path)
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
