import uuid

import pytest

from marin_assets_tests.cluster.rig import servers


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as variables:
        yield variables


@pytest.fixture
def bucket(project, minio, monkeypatch):
    """Moves the project's store to a new prefix on MinIO."""
    prefix = f"s3://store/{uuid.uuid4().hex[:8]}"
    for name, value in {**minio, "MARIN_PREFIX": prefix}.items():
        monkeypatch.setenv(name, value)
    return prefix
