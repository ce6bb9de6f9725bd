"""What `wandb login` and `hf auth login` have written reaches workers, and nothing else."""

import os
import sys
from unittest import mock

import pytest
from huggingface_hub import constants

from marin_assets.compute.variables import forwarded_variables
from marin_assets.orchestration.settings import open_settings
from marin_assets.redaction import redact
from marin_assets.training import tracking

TOKEN, KEY, OWN_KEY, OWN_SERVER = "a-made-up-hub-token", "a" * 40, "b" * 40, "https://wandb.invalid:8443"


@pytest.fixture(autouse=True)
def logins(project, monkeypatch):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(project.write("token", f"{TOKEN}\n")))
    netrc = f"machine api.forge.coreweave.com login user password {KEY}\n"
    netrc += f"machine wandb.invalid:8443 login user password {OWN_KEY}\ndefault login me password another-service\n"
    files = {"NETRC": str(project.write("netrc", netrc)), "WANDB_CONFIG_DIR": str(project.root / "config")}
    files["HF_HOME"] = str(project.root)
    others = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "HF_", "HUGGING"))}
    with mock.patch.dict(os.environ, others | files, clear=True):
        yield


@pytest.mark.parametrize("host", ["api.forge.coreweave.com", "api.wandb.ai"])
def test_logins_are_forwarded_and_hidden_as_soon_as_a_cluster_is_chosen(project, host):
    project.write("netrc", f"machine {host} login user password {KEY}\n")
    project.write(".marin.yaml", "clusters: {far: {backend: kubernetes, image: a, prefix: 's3://a/b'}}")
    assert tracking._mode() == "online"
    with mock.patch.dict(sys.modules, huggingface_hub=None):  # A cached run does not pay for importing it.
        open_settings(cluster="far")
    assert redact(f"{TOKEN} {KEY}").count("a") == 0
    assert forwarded_variables({}) == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": KEY}


def test_a_key_goes_only_to_its_own_server(project):
    project.write("config/settings", f"[default]\nbase_url = {OWN_SERVER}\n")
    assert forwarded_variables({}) == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": OWN_KEY, "WANDB_BASE_URL": OWN_SERVER}
    assert "WANDB_API_KEY" not in forwarded_variables({"WANDB_BASE_URL": "https://other.invalid"})


def test_variables_win_and_can_keep_a_login_here():
    os.environ["WANDB_MODE"] = "offline"
    assert forwarded_variables({"HF_TOKEN": ""}) == {"HF_TOKEN": ""}
    os.environ.update(WANDB_MODE="online", WANDB_API_KEY="given", HF_TOKEN="given")
    assert forwarded_variables({}) == {"HF_TOKEN": "given", "WANDB_API_KEY": "given"}


def test_a_token_that_cannot_or_may_not_be_used_stays_here(monkeypatch):
    with mock.patch("huggingface_hub.get_token", side_effect=PermissionError):
        assert "HF_TOKEN" not in forwarded_variables({})
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert "HF_TOKEN" not in forwarded_variables({})
