import dataclasses
import enum
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import marin_assets
from marin_assets import (
    AdamConfig,
    LlamaConfig,
    MarinError,
    MeshConfig,
    ResourceConfig,
    llama_nano,
    step,
    tokenized,
    train_lm,
)
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import shout, write


def cache(name="tokenized/a", **changes):
    return tokenized(name=name, **{"source": "a.jsonl", "tokenizer": "./tok", "version": VERSION, **changes})


def checkpoint(**changes):
    arguments = {"model": llama_nano, "datasets": {cache(): 1.0}, "batch_size": 4, "num_train_steps": 10}
    return train_lm(name="checkpoints/a", version=VERSION, **{**arguments, **changes})


def test_making_handles_imports_nothing_heavy_and_touches_no_file(project):
    code = """
        import sys
        from marin_assets import *
        from marin_assets.experiments import quickstart, tinystories
        quickstart.build(), tinystories.build()
        print([name for name in ("jax", "dagster", "tokenizers", "huggingface_hub", "pyarrow") if name in sys.modules])
    """
    script = project.write("../script.py", code)
    assert project.command(sys.executable, script) == "[]\n"
    assert list(project.root.iterdir()) == []


def test_every_public_name_loads():
    assert all(getattr(marin_assets, name) is not None for name in marin_assets.__all__)
    assert marin_assets.LevanterCheckpoint is marin_assets.Checkpoint


def test_fingerprints_are_a_stored_format():
    """If this fails, every store in the world has just gone out of date."""
    from marin_assets.experiments import tinystories

    assert [handle.fingerprint[:16] for handle in lineage([tinystories.build()])] == [
        "6ae1638c51b17405",
        "49caa819ccb02df3",
        "41fff122786a6248",
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"resources": ResourceConfig.with_cpu(cpu=8)},
        {"remat": True, "mesh": MeshConfig(tensor=2), "keep_checkpoint_every": 5},
        {"checkpoint_every": 5, "run_id": "x", "tags": ["y"]},
        {"seed": 0, "precision": "f32", "seq_len": 512, "optimizer": AdamConfig(learning_rate=6e-4)},
        {"datasets": {cache(): 1}, "batch_size": np.int64(4)},
    ],
)
def test_what_stays_out_of_the_fingerprint(changes):
    assert checkpoint(**changes).fingerprint == checkpoint().fingerprint


def test_everything_else_counts():
    variants = [
        {},
        {"seed": 1},
        {"precision": "bf16"},
        {"microbatch_size": 2},
        {"z_loss_weight": 1e-4},
        {"max_eval_batches": 1},
        {"validation": []},
        {"seq_len": 256},
        {"init_from": "org/model"},
        {"num_train_steps": None, "num_train_epochs": 10},
        {"datasets": [(0, {cache(): 1}), (5, {cache(): 1})]},
        {"optimizer": marin_assets.MuonConfig()},
        {"model": marin_assets.GrugConfig(512, 32, 128, 2, 2, 2)},
        {"optimizer": AdamConfig(max_grad_norm=None)},
        {"model": dataclasses.replace(llama_nano, rope_theta=5e5)},
        {"datasets": {cache("tokenized/b"): 1.0}},
        {"datasets": {cache(version="2026.06.29"): 1.0}},
    ]
    assert len({checkpoint(**changes).fingerprint for changes in variants}) == len(variants)


def test_the_order_of_a_mixture_does_not_count():
    a, b = cache(), cache("tokenized/b")
    assert checkpoint(datasets={a: 1, b: 2}).fingerprint == checkpoint(datasets={b: 2, a: 1}).fingerprint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: checkpoint(batch_size=0), "batch_size must be an integer of at least 1, not 0"),
        (lambda: checkpoint(num_train_steps="10"), "num_train_steps .* not '10'"),
        (lambda: checkpoint(seq_len=513), "seq_len=513 .* max_seq_len=512"),
        (lambda: checkpoint(microbatch_size=3), "microbatch_size .* not 3"),
        (lambda: checkpoint(precision="fp16"), "precision .* not 'fp16'"),
        (lambda: checkpoint(model="llama"), "model .* not 'llama'"),
        (lambda: checkpoint(datasets={}), "datasets"),
        (lambda: checkpoint(datasets={cache(): -1}), "weight of tokenized/a.* not -1"),
        (lambda: checkpoint(datasets={cache(): math.nan}), "not nan"),
        (lambda: checkpoint(datasets={cache(): 0}), "above zero"),
        (lambda: checkpoint(datasets={"a.jsonl": 1}), "token cache"),
        (lambda: checkpoint(datasets={cache(version="dev"): 1}), "cannot depend on tokenized/a@dev"),
        (lambda: checkpoint(resources="cpu"), "resources"),
        (lambda: checkpoint(num_train_epochs=1), "either num_train_steps or num_train_epochs"),
        (lambda: checkpoint(datasets=[(3, {cache(): 1})]), "the first starts at 0"),
        (lambda: checkpoint(datasets=[(0, {cache(): 1}), (10, {cache(): 1})]), "below the run's 10 steps"),
        (lambda: checkpoint(init_from=cache()), "init_from must be"),
        (lambda: checkpoint(model=None, init_from="org/model"), "give seq_len"),
        (lambda: checkpoint(optimizer=marin_assets.CustomOptimizer(lambda: None)), "not a lambda"),
        (lambda: marin_assets.CustomModel(cache, {"name": "twice"}), "cache: "),
        (lambda: AdamConfig(lr_schedule="step"), "lr_schedule .* not 'step'"),
        (lambda: ResourceConfig.with_gpu("H1000"), "not 'H1000'"),
        (lambda: ResourceConfig.with_tpu("v4-3"), "not 'v4-3'"),
        (lambda: AdamConfig(learning_rate=-1), "learning_rate .* not -1"),
        (lambda: LlamaConfig(8, 30, 8, 4, 4, 1), "hidden_dim .* not 30"),
        (lambda: LlamaConfig(8, 32, 8, 4, 3, 1), "num_kv_heads .* not 3"),
        (lambda: ResourceConfig.with_cpu(ram="lots"), "ram .* not 'lots'"),
        (lambda: cache(sample_count=0), "sample_count .* not 0"),
        (lambda: cache(source=[]), "source"),
        (lambda: cache(subset="en"), "subset='en' applies to a Hub dataset"),
        (lambda: cache() / "../other", "stays inside"),
        (lambda: write(name="a", version="dev", colour="red"), "colour"),
        (lambda: shout(name="a", version="dev"), "source"),
        (lambda: write(name="a/dev", version="dev"), "inside another"),
        (lambda: write(name="a", version="dev", text=[object()]), r"text=...\)\[0\] is a object"),
        (lambda: write(name="a", version="dev", text=lambda: 1), "not a lambda"),
        (lambda: step(lambda output: None), "not a lambda"),
    ],
)
def test_a_bad_config_fails_when_the_handle_is_made(make, message):
    with pytest.raises(MarinError, match=message):
        make()


def test_a_closure_is_refused():
    def inner(output):
        pass

    with pytest.raises(MarinError, match="top level"):
        step(inner)


@pytest.mark.parametrize(
    "name",
    ["", "/a", "a/", "../a", "a/../b", "a//b", ".locks/a", "a b", "a@b", "a\n", "users/x/a", f"a/{VERSION}", None],
)
def test_names_stay_inside_the_prefix(name):
    with pytest.raises(MarinError, match="name must be"):
        write(name=name, version=VERSION)


@pytest.mark.parametrize("version", ["", "..", "v1", "2026.6.28", "2026.13.01", "2026.06.28/..", "dev\n", 2026.06])
def test_a_version_is_a_date_or_dev(version):
    with pytest.raises(MarinError, match="version must be"):
        write(name="a", version=version)


def test_one_name_is_one_asset():
    first = write(name="a", version=VERSION)
    assert lineage([first, write(name="a", version=VERSION)]) == [first]
    with pytest.raises(MarinError, match="two versions"):
        lineage([first, write(name="a", version="dev")])
    with pytest.raises(MarinError, match=r"two recipes .*arguments\.text"):
        lineage([first, write(name="a", version=VERSION, text="other")])


def test_a_long_chain_needs_no_recursion():
    handle = write(name="0", version=VERSION)
    for number in range(1, 3000):
        handle = shout(name=str(number), version=VERSION, source=handle)
    assert len(lineage([handle])) == 3000


def test_editing_an_argument_afterwards_changes_no_recipe():
    words = ["a"]
    handle = write(name="a", version=VERSION, text=words)
    words.append("b")
    assert handle.recipe.arguments == {"text": ["a"]}


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Options:
    sizes: tuple = (1, 2)


VALUES = [
    *(1, 1.0, True, "1", None, math.inf, [1], (1,), frozenset([1, "a"]), Path("1"), Colour.RED, Options(), Options(())),
    *({"1": 1}, {1: 1}, {"$type": "x"}, {"$tuple": [1]}, llama_nano, cache, math.sqrt, "é\ud800"),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_arguments_reach_the_worker_as_they_were(value):
    decoded = codec.decode(write(name="a", version="dev", text=value).config, STORED_TYPES).arguments["text"]
    assert (type(decoded), decoded) == (type(value), value)


def test_different_arguments_are_different_recipes():
    assert len({write(name="a", version="dev", text=value).fingerprint for value in VALUES}) == len(VALUES)
