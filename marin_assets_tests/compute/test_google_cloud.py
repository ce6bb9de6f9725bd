"""What we need of Cloud Storage and its client, and the script that sets up a project."""

import http.server
import inspect
import os
import subprocess
import tomllib
import uuid

import fsspec
import gcsfs
import pytest
from packaging.requirements import Requirement

from marin_assets.compute.placement import Compute
from marin_assets.storage.buckets import soft_delete_warning
from marin_assets_tests.artifacts.test_handle import checkpoint
from marin_assets_tests.cluster.rig.servers import reply, serving
from marin_assets_tests.support.project import CHECKOUT, VERSION
from marin_assets_tests.support.steps import write


@pytest.fixture
def bucket_that_answers(monkeypatch):
    """Makes a prefix in a bucket whose description is given."""
    answers = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply(self, *answers[self.path.partition("?")[0].removeprefix("/storage/v1/b/")])

        def log_message(self, *_):
            pass

    def make(status, content):
        answers[name := uuid.uuid4().hex] = status, content
        return f"gs://{name}/marin"

    with serving(Handler) as address:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
        options = {"token": "anon", "project": "made-up", "endpoint_url": f"http://{address}"}
        monkeypatch.setitem(fsspec.config.conf, "gcs", options)
        monkeypatch.setitem(fsspec.config.conf, "gs", options)
        yield make


def test_soft_delete_gets_a_warning_from_steps_that_train_even_here(bucket_that_answers):
    prefix = bucket_that_answers(200, {"location": "US", "softDeletePolicy": {"retentionDurationSeconds": "604800"}})
    (warning,) = Compute().warnings(checkpoint(), prefix)
    assert "7 more days" in warning
    assert f"buckets update {prefix.removesuffix('/marin')} --clear-soft-delete" in warning
    assert Compute().warnings(write(name="a", version=VERSION), prefix) == []


def test_a_store_without_soft_delete_or_that_does_not_say_gets_no_warning(bucket_that_answers, tmp_path):
    prefixes = [
        bucket_that_answers(200, {"softDeletePolicy": {"retentionDurationSeconds": "0"}}),
        bucket_that_answers(200, {"location": "US"}),
        bucket_that_answers(403, {"error": {"code": 403, "message": "no storage.buckets.get access"}}),
        str(tmp_path),
    ]
    assert list(map(soft_delete_warning, prefixes)) == [None] * 4


def test_every_extra_asks_for_a_gcsfs_that_can_take_a_lease():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [each for lines in extras.values() for each in map(Requirement, lines) if each.name == "gcsfs"]
    assert [list(each.specifier.filter(["2026.8.0", "2026.12.0"])) for each in wanted] == [["2026.12.0"]] * 2
    assert "if_generation_match" in inspect.signature(gcsfs.core.GCSFileSystem._pipe_file).parameters


# A project is a folder with a file for each account and role. A deleted role keeps its name, as in IAM.
GCLOUD = """#!/usr/bin/env bash
name=${4%%@*}
fail() { echo "ERROR: $1" >&2; exit 1; }
case "$1 $2 $3" in
  "projects describe made-up") echo 123 ;;
  "iam "*" create") [[ -e $name ]] && fail ALREADY_EXISTS; echo "$*" > "$name" ;;
  "iam "*" describe") [[ -e $name ]] || fail NOT_FOUND; [[ -e $name.deleted ]] && echo True ;;
  "iam roles undelete") rm "$name.deleted" || fail FAILED_PRECONDITION ;;
  "iam roles update") [[ -e $name && ! -e $name.deleted ]] || fail FAILED_PRECONDITION; echo "$*" > "$name" ;;
  *add-iam-policy-binding*) echo "$*" >> bindings ;;
  "services enable "*) ;;
  *) fail "unknown command $*" ;;
esac
exit 0
"""


def test_the_iam_script_can_be_run_again_and_brings_the_roles_up_to_date(tmp_path):
    def run(*buckets):
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
        command = ["bash", CHECKOUT / "deploy/tpu-vm/iam.sh", "made-up", *buckets]
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (ended.returncode, ended.stderr) == (0, "")

    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)
    run("first")
    (tmp_path / "marinCoordinator").write_text("--permissions=of.an.earlier.release")
    (tmp_path / "marinWatchdog.deleted").touch()
    run("first", "gs://second")
    assert "--permissions=tpu.nodes.create," in (tmp_path / "marinCoordinator").read_text()
    assert not (tmp_path / "marinWatchdog.deleted").exists()
    assert (tmp_path / "bindings").read_text().count("gs://second") == 4
