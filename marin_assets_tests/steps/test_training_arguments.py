"""Arguments of a run that are easy to get wrong."""

import pytest

from marin_assets import AdamConfig, FrozenModel, MarinError, MuonConfig, ResourceConfig, branch, perplexity
from marin_assets.accelerators import GPUS, chip_of_kind
from marin_assets.artifacts.graph import codec
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.kubernetes.manifests import node_labels
from marin_assets.steps.training.arguments import vary
from marin_assets_tests.steps.test_train import checkpoint


def test_a_decay_of_one_step_is_warned_of_whether_the_run_is_built_or_cached(cache):
    def warnings(optimizer):
        recipe = checkpoint({cache: 1}, optimizer=optimizer).recipe
        assert list(recipe.estimate(ResourceConfig(), {}).warnings) == recipe.cached_warnings([])
        return "".join(recipe.cached_warnings([]))

    assert "Levanter means the whole run by it, which is decay=None here" in warnings(AdamConfig(warmup=0, decay=1.0))
    assert 'lr_schedule="linear"' in warnings(MuonConfig(decay=1, lr_schedule="wsd"))
    assert warnings(AdamConfig(decay=0.99)) == warnings(AdamConfig(decay=2)) == warnings(AdamConfig()) == ""


def test_a_saved_state_is_refused_as_a_model(cache):
    run = checkpoint({cache: 1})
    uses = [lambda path: checkpoint({cache: 1}, "b", init_from=path), FrozenModel]
    for use in [*uses, lambda path: perplexity("b", path, {"a": cache}, "dev")]:
        use(run / "hf")
        with pytest.raises(MarinError, match="state/2 holds no model"):
            use(run / "state/2")


def test_whole_floats_and_misspelt_keywords(cache):
    assert checkpoint({cache: 1}, num_train_steps=1e3).config == checkpoint({cache: 1}, num_train_steps=1000).config
    with pytest.raises(MarinError, match="num_train_steps must be an integer"):
        checkpoint({cache: 1}, num_train_steps=2.5)
    with pytest.raises(MarinError, match="Did you mean 'eval_every'"):
        checkpoint({cache: 1}, eval_evry=5)
    with pytest.raises(MarinError, match="Did you mean 'learning_rate'"):
        AdamConfig(learning_rat=1e-3)


@pytest.mark.parametrize(
    ("variant", "device_kind"),
    [
        ("L40S", "NVIDIA L40S"),
        ("L40", "NVIDIA L40"),
        ("A6000", "NVIDIA RTX A6000"),
        ("A10G", "NVIDIA A10G"),
        ("GH200", "NVIDIA GH200 480GB"),
        ("RTX4090", "NVIDIA GeForce RTX 4090"),
        ("T4", "Tesla T4"),
        ("V100", "Tesla V100-SXM2-16GB"),
    ],
)
def test_a_gpu_is_known_by_its_name_its_device_kind_and_its_node_label(variant, device_kind):
    resources = ResourceConfig.with_gpu(variant, 2)
    assert ResourceConfig.with_device(f"{variant.lower()}x2") == resources
    assert chip_of_kind(device_kind) is GPUS[variant]
    labels = node_labels(
        Cluster(name="a", backend="kubernetes", image="a", prefix="s3://a", cloud="eks"), resources, []
    )
    assert device_kind.replace(" ", "-") in labels["nvidia.com/gpu.product"]


def test_every_gpu_has_a_node_label_unless_gke_lacks_it():
    for variant in GPUS:
        assert node_labels(
            Cluster(name="a", backend="kubernetes", image="a", prefix="s3://a", cloud="eks"),
            ResourceConfig.with_gpu(variant),
            [],
        )
    with pytest.raises(MarinError, match="GKE has no label for A6000"):
        node_labels(
            Cluster(name="a", backend="kubernetes", image="a", prefix="s3://a", cloud="gke"),
            ResourceConfig.with_gpu("A6000"),
            [],
        )


def test_shuffle_block_is_part_of_the_recipe_only_if_it_is_given(cache):
    plain, blocked = checkpoint({cache: 1}), checkpoint({cache: 1}, shuffle_block=64)
    assert "shuffle_block" not in codec.encode(plain.recipe, canonical=True)
    assert codec.encode(blocked.recipe, canonical=True)["shuffle_block"] == 64
    assert vary(plain, plain.name, {"shuffle_block": 64.0}, "sweep").config == blocked.config
    assert branch("b", blocked, 10, "dev", seed=1).recipe.shuffle_block == 64
    for bad in (0, -1, 2.5, True, "64"):
        with pytest.raises(MarinError, match="shuffle_block must be an integer of at least 1"):
            checkpoint({cache: 1}, shuffle_block=bad)
