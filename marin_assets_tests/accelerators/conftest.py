import importlib.util
import json
import shutil

import pytest

from marin_assets import llama_8b
from marin_assets.lm.hf.config import to_hf_config
from marin_assets_tests.accelerators import runs

GIB = 2**30
needs_gpu_compiler = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs Linux")
needs_tpu_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs libtpu, of the `tpu` extra, which the registry may refuse"
)


@pytest.fixture
def compiled(project, hub, monkeypatch):
    """Gives the training runs in the output of `plan --compile --json`, by name."""
    config = json.dumps(to_hf_config(llama_8b) | {"vocab_size": 128_256})
    hub.commit(runs.HUB_MODEL, {"config.json": config}, kind="model")
    project.write(f"{runs.FOLDER}/config.json", config)
    shutil.copy(runs.__file__, project.root)

    def plan(*experiment, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        process = project.start("marin-assets", "plan", "--compile", "--json", *experiment, stderr=None)
        return {entry["name"]: entry for entry in json.loads(process.communicate()[0]) if "compiles" in entry}

    return plan


def assert_all_fit(entries):
    assert entries
    for name, entry in entries.items():
        assert entry["compiles"] and entry["fits"], (name, entry["warnings"])
        assert entry["attention"] in ("flash", "splash"), name
        estimate = entry["estimate"].get("memory_per_device")
        print(f"{name}: {entry['memory_bytes'] / GIB:.1f} GiB a chip, estimated at {(estimate or 0) / GIB:.1f}")
        if estimate:
            assert estimate == pytest.approx(entry["memory_bytes"], rel=0.25), name
