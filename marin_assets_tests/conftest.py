import importlib.metadata
import os
import shutil
import uuid
from pathlib import Path

# Before any client is imported: no telemetry, no metadata probes, and none of the developer's own settings.
os.environ.update(
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    JAX_PLATFORMS=os.environ.get("TEST_JAX_PLATFORMS", "cpu"),
    TPU_SKIP_MDS_QUERY="1",
    DAGSTER_DISABLE_TELEMETRY="1",
    DAGSTER_DG_UPDATE_CHECK_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_TOKEN_PATH=os.devnull,
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    TOKENIZERS_PARALLELISM="true",
)
for _name in [
    name
    for name in os.environ
    if name.startswith(("MARIN_", "DAGSTER_HOME", "DAGSTER_CLI", "ACCELERATOR", "WANDB_API"))
]:
    del os.environ[_name]

# All test processes and their workers share one compilation cache, which is not the developer's.
os.environ.update(
    JAX_COMPILATION_CACHE_DIR=str(Path(__file__).parents[1] / ".pytest_cache" / "d" / "jax"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    OMP_NUM_THREADS="1",  # Idle threads of PyTorch and BLAS spin, on cores that other tests need.
)
# Optimizing a tiny model's code takes far longer than running it. The `optimized` fixture undoes this.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # 0.12 aborts on this flag.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import pytest  # noqa: E402

from marin_assets_tests.support.hub import LoopbackHub  # noqa: E402
from marin_assets_tests.support.project import Project  # noqa: E402
from marin_assets_tests.support.text import sentences  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _reservations_of_wider_fixtures(tmp_path_factory):
    """What module and session fixtures build must not wait for another test process either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MARIN_RESERVATIONS", str(tmp_path_factory.mktemp("reservations")))
        yield


@pytest.fixture(autouse=True)
def reservations(_reservations_of_wider_fixtures):
    """Each test has the machine to itself. The folder is made by the first build, and is outside of `tmp_path`."""
    folder = Path(os.environ["MARIN_RESERVATIONS"], uuid.uuid4().hex)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MARIN_RESERVATIONS", str(folder))
        yield folder


@pytest.fixture
def optimized(monkeypatch):
    """Processes that the test starts compile as a user's do. It pays for real models and for long runs."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory with a store and a Dagster home of its own."""
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("MARIN_PREFIX", str(root / "store"))
    monkeypatch.setenv("MARIN_USER", "tester")
    project = Project(root)
    yield project
    project.end_processes()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with LoopbackHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        yield server


@pytest.fixture
def hub_in_process(hub, tmp_path, monkeypatch):
    """The clients in the test's own process, which read their settings at import, also download from `hub` alone."""
    from huggingface_hub import constants, hf_api

    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """GPT-2's tokenizer files, as the Hub has them."""
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("gpt2")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), folder)
    return folder


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    from marin_assets.data.bpe import train_bpe

    folder = tmp_path_factory.mktemp("tokenizer")
    train_bpe(sentences(300), 320, "<|endoftext|>", ["<|endoftext|>"]).save(str(folder))
    return folder


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public test data in a folder shared/data beside the checkout")
    return folder
