"""`new`: a project of one's own, from a template."""

import importlib.metadata
import importlib.resources
import json
import os
import re
import shlex
import urllib.parse
from pathlib import Path

import click

from marin_assets.compute.requirements import origin_of
from marin_assets.errors import MarinError

TEMPLATES = {"tiny-stories": [], "speech-asr": ["speech"]}
"""With the extras that each needs."""

_IGNORED = (
    ".venv/",
    ".dagster/",
    "local_store/",
    "wandb/",
    "build/",
    "*.egg-info/",
    "__pycache__/",
    ".env",
    ".marin.yaml",
)
_PYPROJECT = """\
[project]
name = "{name}"
version = "0.1.0"
requires-python = ">=3.11"
# marin-assets is on no index, where its bare name could be a stranger's package.
dependencies = [{dependency}]

[project.optional-dependencies]
{extras}

[build-system]
requires = ["setuptools>=64"]
build-backend = "setuptools.build_meta"

[tool.setuptools]
py-modules = []
"""


def _source_url(given: str | None) -> str:
    url = given or origin_of("marin-assets")
    if not url:
        raise MarinError(
            "cannot tell where marin-assets was installed from. Name its folder, wheel or URL with --source."
        )
    parts = urllib.parse.urlsplit(url := url if "://" in url else Path(url).expanduser().resolve().as_uri())
    if parts.scheme == "file" and not os.path.exists(path := urllib.parse.unquote(parts.path)):
        raise MarinError(
            f"there is no {path} to install marin-assets from. Name its folder, wheel or URL with --source."
        )
    # The project will be shared, so a password or token stays out of it.
    return url if "ssh" in parts.scheme else url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


def _pyproject(folder: Path, template: str, url: str) -> str:
    def requirement(*more: str) -> str:
        extras = ",".join([*TEMPLATES[template], *more])
        return json.dumps(f"marin-assets{f'[{extras}]' if extras else ''} @ {url}", ensure_ascii=False)

    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")
    extras = "\n".join(f"{extra} = [{requirement(extra)}]" for extra in ("gpu", "tpu", "kubernetes", "tpu-vm"))
    # A project that had a library's name would be installed in its place.
    return _PYPROJECT.format(name=f"{name or template}-experiment", dependency=requirement(), extras=extras)


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--template", type=click.Choice(list(TEMPLATES)), default="tiny-stories", show_default=True)
@click.option("--source", metavar="PATH|URL", help="Where the project gets marin-assets. By default, where this did.")
def new(folder: Path, template: str, source: str | None) -> None:
    """Start a project of your own in FOLDER."""
    originals, stem = importlib.resources.files("marin_assets.templates"), template.replace("-", "_")
    files = {
        "launch.py": (originals / f"{stem}.py").read_text("utf-8"),
        "README.md": (originals / f"{stem}.md").read_text("utf-8"),
        "pyproject.toml": _pyproject(folder, template, _source_url(source)),
        ".gitignore": "\n".join(_IGNORED) + "\n",
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise MarinError(f"{folder} already has a {taken[0]}. Nothing was written; pick another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")
    click.echo(f"Wrote {', '.join(files)} into {folder}. Next:\n\n  cd {shlex.quote(str(folder))}")
    click.echo(
        "  python3 -m venv .venv && source .venv/bin/activate && pip install -e .\n  ACCELERATOR=cpu python launch.py"
    )
