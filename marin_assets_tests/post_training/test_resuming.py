"""Each trainer through the whole product: killed and resumed, on eight devices, and in two processes."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from marin_assets import AdamConfig, LoraConfig, MeshConfig, ResourceConfig
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.post_training import examples
from marin_assets_tests.post_training.examples import curve, dpo, grpo, samples, sft
from marin_assets_tests.steps.test_resuming import said
from marin_assets_tests.support.project import wait_until

pytestmark = pytest.mark.slow

LORA = LoraConfig(rank=4)
TRAINERS = {
    "sft": (sft, {}),
    "lora": (sft, {"lora": LORA}),
    "dpo": (dpo, {}),
    "grpo": (grpo, {"lora": LORA, "kl_weight": 0.1, "reward": examples.share_of_e, "batch_size": 2}),
}


def steps_taken(folder):
    attempt = folder.last_attempt()
    return len(read_metrics(attempt.work)) if attempt else 0


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*")}


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_killed_run_ends_with_the_same_bits(project, model, monkeypatch, kind):
    monkeypatch.setenv("MARIN_CPU_KERNELS", "off" if kind == "lora" else "on")
    # A killed worker would be restarted at once, before the test could change its environment.
    monkeypatch.setattr("marin_assets.orchestration.building.restarts._LOCAL_RESTARTS", 0)
    train, settings = TRAINERS[kind]
    settings = settings | {"num_train_steps": 150, "checkpoint_every": 20}
    if kind == "grpo":  # Enough signal for the reward to rise clearly.
        settings |= {"group_size": 8, "kl_weight": 0.01, "optimizer": AdamConfig(learning_rate=1e-2)}
    project.build(unbroken := train(project, model, "unbroken", **settings))
    killed = train(project, model, "killed", **settings)
    with ThreadPoolExecutor(1) as background:
        running = background.submit(project.try_build, killed)
        wait_until(lambda: running.done() or steps_taken(project.folder(killed)) > 45, longest_pause=0.02)
        (worker,) = (child for child in psutil.Process().children() if "compute.worker" in " ".join(child.cmdline()))
        worker.kill()
        assert list(running.result().failed) == ["killed"]
    monkeypatch.setenv("MARIN_CPU_KERNELS", "on" if kind == "lora" else "off")  # It keeps to what it began with.
    output = said(project.build(killed).events)
    assert "resuming from step" in output
    assert "with the reference" not in output
    assert project.folder(killed).record().digest == project.folder(unbroken).record().digest
    assert curve(project, killed) == curve(project, unbroken)
    for folder in ("adapter", "samples"):
        assert files(project.path(killed) / folder) == files(project.path(unbroken) / folder)
    if kind == "grpo":
        rewards = curve(project, killed, "reward")
        assert sum(rewards[-20:]) > 1.5 * sum(rewards[:20])


@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        ("sft", MeshConfig(data=2, tensor=2)),
        ("lora", MeshConfig()),
        ("dpo", MeshConfig(data=2, tensor=2)),
        ("grpo", MeshConfig(data=2, tensor=2)),
        ("dpo", "two processes"),
        ("grpo", "two processes"),
    ],
    ids=str,
)
def test_many_devices_give_the_losses_of_one(project, model, monkeypatch, kind, devices):
    train, settings = TRAINERS[kind]
    settings = settings | {"num_train_steps": 5}
    monkeypatch.setenv("MARIN_CPU_KERNELS", "on")  # They serve only the single device.
    project.build(one := train(project, model, "one", **settings))
    if isinstance(devices, MeshConfig):
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
        many = train(project, model, "many", mesh=devices, **settings)
    else:
        many = train(project, model, "many", resources=ResourceConfig.with_cpu(replicas=2), **settings)
    project.build(many)
    assert project.folder(many).record().summary["devices"] == f"{8 if isinstance(devices, MeshConfig) else 2} x cpu"
    for name in ("loss", "grad_norm"):
        assert curve(project, many, name) == pytest.approx(curve(project, one, name), rel=1e-4, abs=2e-6), name
    if kind == "grpo":
        assert samples(project, many, 5) == samples(project, one, 5)
