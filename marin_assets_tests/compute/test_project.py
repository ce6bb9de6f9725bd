"""Which files and dependencies of a project travel."""

import importlib.metadata
import json
import os
import subprocess

import pytest

from marin_assets import MarinError
from marin_assets.compute import archive
from marin_assets.compute.bootstrap import unpack
from marin_assets.compute.installer import install_in_overlay, is_satisfied
from marin_assets.compute.project import project_files, project_root
from marin_assets.compute.requirements import Resolver, own_requirements
from marin_assets_tests.support.project import CHECKOUT
from marin_assets_tests.support.wheels import make_unbuildable

SENT = ["data/words.txt", "lib/helper.py", "pyproject.toml", "run.py"]
KEPT = [
    ".env",
    ".marin.yaml",
    ".aws/config",
    "id_rsa",
    "tls.pem",
    "env/pyvenv.cfg",
    "env/a.py",
    "out/.locks/a",
    "out/b",
]


def needs_of(project, platform="cpu"):
    resolver = Resolver(platform)
    resolver.add_project(str(project.root))
    return resolver.needs


def names(project, root):
    return [os.path.relpath(path, project.root) for path in project_files(root)]


@pytest.mark.parametrize("has_git", [False, True])
def test_a_project_is_sent_without_its_keys_environments_and_stores(project, has_git):
    for name in [*SENT, *KEPT]:
        project.write(name, "")
    if has_git:
        subprocess.run(["git", "init", "-q"], check=True)
        project.write(".gitignore", "ignored.txt")
        project.write("ignored.txt", "")
    assert names(project, project_root(str(project.root / "lib/helper.py"))) == SENT


def test_of_a_folder_that_is_no_project_only_python_files_are_sent(project):
    for name in ("run.py", "helper.py", "diary.txt", "photos/a.py"):
        project.write(name, "")
    assert names(project, project_root(str(project.root / "run.py"))) == ["helper.py", "run.py"]


def test_files_with_secrets_stay_behind_and_needed_ones_are_refused(project, monkeypatch):
    project.write("requirements.txt", "")
    project.write("account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----\\n' + "A" * 64)
    leaky = project.write("run.py", "KEY = 'made-up-key'")
    packed, notes = archive.Archive({"MY_KEY": "made-up-key"}), []
    packed.add_project(str(project.root), notes.append)
    assert notes == ["not sent to the cluster: account.json (holds a private key), run.py (holds the value of MY_KEY)"]
    with pytest.raises(MarinError, match="holds the value of MY_KEY"):
        packed.add_needed([str(leaky)])
    monkeypatch.setattr(archive, "MAX_BYTES", 100)
    with pytest.raises(MarinError, match=r"The largest: .*/b\.txt"):
        packed.add_needed([str(project.write("a.txt", "a" * 50)), str(project.write("b.txt", "b" * 60))])


def test_a_bundle_that_was_changed_is_not_run(project):
    digest = archive.Archive({}).upload("first.tar.gz", {"a": 1})
    assert unpack("first.tar.gz", digest, "first") == {"a": 1}
    archive.Archive({}).upload("first.tar.gz", {"a": 2})
    with pytest.raises(OSError, match="is not the bundle that was uploaded"):
        unpack("first.tar.gz", digest, "second")


def test_dependencies_get_the_platforms_extra_and_this_machines_versions(project):
    content = """
        [project]
        dependencies = ["marin-assets[gcs] @ file:///elsewhere", "pytest>=1", "numpy>=1", "absent<2"]
        optional-dependencies = {gpu = ["for-gpu"], tpu = ["for-tpu"]}
    """
    project.write("pyproject.toml", content)
    lines = needs_of(project, "tpu").lines
    assert lines == [f"pytest=={importlib.metadata.version('pytest')}", "numpy>=1", "absent<2", "for-tpu"]
    assert is_satisfied(lines[:2])
    assert not is_satisfied(lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_reads_the_same_however_it_was_saved(project, encoding):
    text = "absent==1 \\\r\n  --hash=sha256:ab  # why\r\n\r\n# a comment\r\n-e .\r\n--pre"
    project.write("requirements.txt", text.encode(encoding))
    assert needs_of(project).lines == ["absent==1", "--pre"]


def test_a_failed_install_names_its_cause(tmp_path):
    lines = ["--no-index", str(make_unbuildable(tmp_path / "native"))]
    with pytest.raises(MarinError, match=r"(?s)could not be installed.*did not run successfully.*no compiler") as error:
        install_in_overlay(lines, str(tmp_path / "environment"), lambda: False)
    assert len(str(error.value).splitlines()) < 60


def test_a_requirements_files_options_reach_pip_and_its_local_files_are_sent(project):
    wheel, pins = project.write("wheels/a-1-py3-none-any.whl", ""), project.write("my pins.txt", "")
    project.write("more.txt", "second ; python_version < '3'")
    lines = [
        "--require-hashes",
        "--no-index --find-links=wheels",
        "--extra-index-url https://${LOGIN}@packages.invalid/simple",
        '-c "my pins.txt"',
        "first[extra] \\\n  >=1 --hash sha256:ab \\\n  --hash=sha256:cd",
        "-rmore.txt",
        "-e git+https://git.invalid/third.git#egg=third  # why",
        "fourth --config-settings=a=b",
    ]
    project.write("requirements.txt", "\n".join(lines))
    needs = needs_of(project)
    assert needs.lines == [
        "--no-index",
        f"--find-links {wheel.parent.as_uri()}",
        lines[2],
        f"--constraint {pins.as_uri()}",
        "first[extra]>=1",
        'second; python_version < "3"',
        "--editable git+https://git.invalid/third.git#egg=third",
        lines[7],
    ]
    assert needs.files == [str(wheel), str(pins)]


def test_comments_and_unquoted_paths_that_pip_itself_would_trip_over_are_read(project):
    folders = [project.write(f"{name}/module.py", "").parent for name in ("my pkg", "bob's")]
    project.write("my/module.py", "")
    project.write("my more.txt", "second --hash=sha256:ab --config-settings=a=b")
    marked = "-e git+https://git.invalid/third.git#egg=third ; python_version > '3'"
    lines = ["# Audio encoding: flac", "absent  # für später", "-e ./my pkg", "-e ./bob's", "-r my more.txt", marked]
    project.write("requirements.txt", "\r\n".join(lines).encode("cp1252"))
    needs = needs_of(project)
    assert needs.lines == ["absent", "second --config-settings=a=b", marked.replace("-e ", "--editable ")]
    assert needs.projects[1:] == list(map(str, folders))


def test_a_tpu_vm_installs_jax_for_tpus_and_no_dagster():
    lines = list(map(str, own_requirements(["tpu", "gcs"])))
    assert {"jax[tpu]", "tenacity>=9"} <= set(lines)
    assert not [line for line in lines if "dagster" in line or "cuda" in line]


def install_by_hand(project, monkeypatch, name, origin):
    info = f"../env/site-packages/{name}-1.0.dist-info"
    project.write(f"{info}/METADATA", f"Name: {name}\nVersion: 1.0\nRequires-Dist: absent\nRequires-Dist: marin-assets")
    project.write(f"{info}/direct_url.json", json.dumps(origin))
    project.write(f"{info}/RECORD", f"{name}/util.py,,")
    module = project.write(f"../env/site-packages/{name}/util.py", "").resolve()
    monkeypatch.syspath_prepend(module.parents[1])
    return module


def test_a_package_from_a_folder_is_never_asked_of_an_index(project, monkeypatch):
    module = install_by_hand(project, monkeypatch, "private", {"url": "file:///gone", "dir_info": {}})
    library = project.write("../lib/pyproject.toml", '[project]\ndependencies = ["other"]').resolve().parent
    install_by_hand(project, monkeypatch, "edited", {"url": library.as_uri(), "dir_info": {"editable": True}})
    project.write("requirements.txt", "-r more/base.txt\nprivate\nedited")
    project.write("more/base.txt", f"-e ../../lib\n-e {CHECKOUT}\nmarin-assets\n-r ../requirements.txt")
    needs = needs_of(project)
    assert needs.lines == ["other", "absent"]
    assert (needs.files, needs.projects) == ([str(module)], [str(project.root), str(library)])
    assert set(needs.import_paths) == {str(library), str(module.parents[1])}
    project.write("pyproject.toml", 'project.dependencies = ["unsynced"]\ntool.uv.sources.unsynced.path = "../a"')
    with pytest.raises(MarinError, match="uv sync"):
        needs_of(project)
