import pytest

from marin_assets import MeshConfig, ResourceConfig, llama_8b, marin_tokenizer, tokenized, train_lm
from marin_assets.orchestration.plans import estimates
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION


def estimate(project, handle):
    return estimates(list(project.plan(handle).values()))[handle.name]


def test_size_epochs_and_repeats(project, cache):
    handle = checkpoint({cache: 1}, num_train_steps=1000)
    assert estimate(project, handle).values["parameters"] == 39_072
    project.build(cache)
    known = estimate(project, handle)
    epochs = 1000 * 4 * 128 / project.folder(cache).record().summary["train_tokens"]
    assert known.values["epochs"] == {str(cache): pytest.approx(epochs, rel=0.02)}
    assert "is repeated" in known.warnings[0]
    assert estimate(project, checkpoint({cache: 1}, num_train_steps=None, num_train_epochs=3)).warnings == ()


@pytest.mark.parametrize(
    ("resources", "options", "warning"),
    [
        (ResourceConfig.with_tpu("v5litepod-256", slice_count=2), {}, None),
        (ResourceConfig.with_gpu("H100", 8), {"microbatch_size": 8}, None),
        (ResourceConfig.with_gpu("H100", 8), {}, "lower microbatch_size"),
        (ResourceConfig.with_gpu("H100", 1), {"microbatch_size": 1}, "use more devices"),
        (ResourceConfig.with_gpu("H100", 8), {"microbatch_size": 8, "mesh": MeshConfig(data=8)}, "will not fit"),
        (ResourceConfig.with_gpu("H100", 8), {"mesh": MeshConfig(tensor=3)}, "does not fit"),
        (ResourceConfig.with_gpu("H100", 8), {"microbatch_size": 4}, "cannot be split over 8"),
        (ResourceConfig.with_cpu(ram="16g"), {}, "will not fit into the 16 GiB"),
    ],
)
def test_whether_an_8b_run_fits(resources, options, warning):
    cache = tokenized("tokenized/a", "a.jsonl", marin_tokenizer, VERSION)
    settings = {"model": llama_8b, "batch_size": 1024, "num_train_steps": 10, "precision": "bf16", **options}
    warnings = train_lm("a", VERSION, datasets={cache: 1}, **settings).recipe.estimate(resources, {}).warnings
    assert (warning in warnings[0]) if warning else not warnings


def test_plan_prints_the_estimate_without_jax(project):
    code = """
        import atexit, sys
        from marin_assets import *
        atexit.register(lambda: print("jax" in sys.modules, file=sys.stderr))
        cache = tokenized("tokenized/a", "exp.py", "./none", "dev")
        build = lambda: train_lm("a", "dev", model=llama_30m, datasets={cache: 1}, batch_size=128, num_train_steps=6000)
    """
    project.write("exp.py", code)
    output = project.cli("plan", "exp.py", status=1)
    assert "33,784,960 parameters, 786,432,000 tokens, 8.7e+16 FLOPs, if the vocabulary has 128,256" in output
    assert "False\n" in output
    assert project.cli_json("plan", "exp.py", status=1)[-1]["estimate"]["flops"] == 8.6953760391168e16


def test_loading_every_recipe_imports_no_numerical_library(project):
    code = "import sys, marin_assets.steps.stored_types; print({'jax', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert project.command("python", "-c", code) == "set()\n"
