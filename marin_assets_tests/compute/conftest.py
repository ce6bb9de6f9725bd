import pytest


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two cores and 8 GiB, with the device files that it is called with."""
    monkeypatch.setattr("marin_assets.compute.placement.machine_capacity", lambda: (2, 8 << 30))
    patterns = {"gpu": (f"{tmp_path}/nvidia[0-9]*", f"{tmp_path}/dxg"), "tpu": (f"{tmp_path}/accel[0-9]*",)}
    monkeypatch.setattr("marin_assets.compute.local._DEVICE_FILES", patterns)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plug_in(*names):
        for name in names:
            (tmp_path / name).touch()

    return plug_in
