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

from marin_assets.cli.output import this_program
from marin_assets.compute.requirements import origin_of
from marin_assets.errors import MarinError

TEMPLATES = {"tiny-stories": [], "speech-asr": ["speech"], "chat": []}
"""With the extras that each needs."""

_EXTRAS = ("gpu", "tpu", "compile", "kubernetes", "tpu-vm", "gcs", "s3", "curation", "eval")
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
    advice = "Name its folder, wheel or URL with --source."
    if not (url := given or origin_of("marin-assets")):
        raise MarinError(f"cannot tell where marin-assets was installed from. {advice}")
    try:
        parts = urllib.parse.urlsplit(url := url if "://" in url else Path(url).expanduser().resolve().as_uri())
    except ValueError as error:
        raise MarinError(f"the source is not a URL ({error}). {advice}") from None
    if parts.scheme == "file" and not os.path.exists(path := urllib.parse.unquote(parts.path)):
        raise MarinError(f"there is no {path} to install marin-assets from. {advice}")
    # The project will be shared, so a password or token stays out of it.
    user, _, host = parts.netloc.rpartition("@")
    login = f"{user.partition(':')[0]}@" if user and "ssh" in parts.scheme else ""
    url = url.replace(parts.netloc, login + host, 1).replace(f"?{parts.query}", "", 1)
    return f"git+{url}" if "+" not in parts.scheme and re.search(r"\.git(@|$)", parts.path) else url


def _pyproject(folder: Path, template: str, url: str) -> str:
    def requirement(*more: str) -> str:
        extras = ",".join([*TEMPLATES[template], *more])
        return json.dumps(f"marin-assets{f'[{extras}]' if extras else ''} @ {url}", ensure_ascii=False)

    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")
    extras = "\n".join(f"{extra} = [{requirement(extra)}]" for extra in _EXTRAS)
    # A project that had a library's name would be installed in its place.
    return _PYPROJECT.format(name=f"{name or template}-experiment", dependency=requirement(), extras=extras)


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--template",
    type=click.Choice(list(TEMPLATES)),
    default="tiny-stories",
    show_default=True,
    help="The project to start from.",
)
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
    if (more := originals / f"{stem}_files").is_dir():
        files |= {file.name: file.read_text("utf-8") for file in sorted(more.iterdir(), key=lambda file: file.name)}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise MarinError(f"{folder} already has a {taken[0]}. Nothing was written; pick another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")
    click.echo(f"Wrote {', '.join(files)} into {folder}. Next:\n\n  cd {shlex.quote(str(folder))}")
    needs = "".join(f", if it has the {extra} extra" for extra in TEMPLATES[template])
    click.echo(f"  {shlex.join(this_program(from_anywhere=True))} run launch.py\n")
    click.echo(f"That uses this installation{needs}. README.md says how to give the project its own.")
