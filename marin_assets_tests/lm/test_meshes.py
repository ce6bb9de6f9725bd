"""Which mesh a run gets, and where its devices lie."""

import dataclasses
import itertools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

from marin_assets import CustomModel, LoraConfig, MarinError, MeshConfig, MuonConfig, ResourceConfig, llama_8b
from marin_assets.accelerators import GPUS, Hardware, chip_of_kind
from marin_assets.artifacts.graph.resources import requested_hardware
from marin_assets.inference import language_model
from marin_assets.inference.model_files import ModelSize
from marin_assets.inference.placement import for_generation
from marin_assets.lm import sharding
from marin_assets.lm.any_model import model_shapes
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.config.weight_shapes import weight_shapes
from marin_assets.lm.devices import describe_hardware
from marin_assets.lm.estimates import generation_shards
from marin_assets.lm.sharding import Runtime, make_mesh
from marin_assets.steps.training.estimate import describe_memory
from marin_assets.training.dry_run.report import held_bytes
from marin_assets.training.memory import estimate_memory
from marin_assets.training.parallelism import Parallelism, choose_parallelism
from marin_assets_tests.lm.examples import FAMILIES, Bigram, lowered_step, make_trainer, trainer_config

LLAMA_70B = dataclasses.replace(llama_8b, hidden_dim=8192, intermediate_dim=28672, num_heads=64, num_layers=80)
H100S = ResourceConfig.with_gpu("H100", 8, replicas=32)


def large_config(model, **changes):
    return trainer_config(model=model, vocab_size=128_256, seq_len=4096, precision="bf16", **changes)


@pytest.mark.parametrize(
    ("resources", "model", "mesh", "expected"),
    [
        (H100S, llama_8b, None, MeshShape(data=32, fsdp=8)),
        (H100S, LLAMA_70B, None, MeshShape(data=8, fsdp=32)),
        (H100S, llama_8b, MeshConfig(tensor=2), MeshShape(data=32, fsdp=4, tensor=2)),
        (H100S, llama_8b, MeshConfig(sequence=16), MeshShape(data=16, sequence=16)),
        (H100S, llama_8b, MeshConfig(data=2), MeshShape(data=2, fsdp=128)),
        (H100S, llama_8b, MeshConfig(fsdp=256), MeshShape(fsdp=256)),
        (ResourceConfig.with_gpu("auto", 8, replicas=32), llama_8b, None, MeshShape(fsdp=256)),
        (ResourceConfig.with_tpu("v6e-64", slice_count=4), llama_8b, None, MeshShape(slice=4, fsdp=64)),
        (ResourceConfig.with_tpu("v6e-32", slice_count=8), LLAMA_70B, None, MeshShape(slice=2, fsdp=128)),
        (ResourceConfig.with_cpu(replicas=2), llama_8b, None, MeshShape(fsdp=2)),
        (ResourceConfig.with_cpu(replicas=3), llama_8b, None, MeshShape(fsdp=3)),
        (ResourceConfig.with_gpu("H100", 6), llama_8b, None, MeshShape(data=3, fsdp=2)),
        (ResourceConfig.with_gpu("L4", 8, replicas=6), llama_8b, None, MeshShape(data=3, fsdp=16)),
        (ResourceConfig.with_tpu("v4-384"), llama_8b, None, MeshShape(data=3, fsdp=64)),
        (ResourceConfig.with_tpu("v4-384", slice_count=2), LLAMA_70B, None, MeshShape(data=3, fsdp=128)),
    ],
)
def test_the_default_mesh_keeps_the_weights_as_close_as_they_fit(resources, model, mesh, expected):
    hardware = requested_hardware(resources)
    config = large_config(model, batch_size=hardware.devices, mesh=mesh)
    choice = choose_parallelism(config, hardware, lambda choice: estimate_memory(config, hardware, choice).total)
    assert choice.mesh == expected


def test_weights_that_the_devices_do_not_divide_count_whole():
    config = large_config(llama_8b, batch_size=6, mesh=MeshConfig(fsdp=6))
    memory, _, warnings = describe_memory(config, ResourceConfig.with_gpu("H100", 6))
    assert memory > 16 * 8e9
    assert "6 does not divide hidden_dim=4096" in warnings[0] and warnings[1].startswith("it will not fit")


@pytest.mark.parametrize("mesh", [MeshShape(fsdp=2, expert=2, tensor=2), MeshShape(fsdp=3, expert=4, tensor=3)])
def test_the_estimate_counts_the_entries_that_a_device_holds(mesh):
    model, runtime = FAMILIES["deepseek"], Runtime(AbstractMesh(tuple(mesh), mesh._fields))
    weights = model_shapes(model, 97, runtime)
    assert held_bytes(weights) == 4 * mesh.entries_held(weight_shapes(model, 97))


@pytest.mark.parametrize(("kind", "model", "expected"), [("A100", llama_8b, 4), ("H100", LLAMA_70B, 8)])
def test_three_hosts_generate_in_groups_that_divide_the_matrices(kind, model, expected):
    hardware = requested_hardware(ResourceConfig.with_gpu(kind, 8, replicas=3))
    assert generation_shards(model, 128_256, "bf16", hardware) == expected


def test_one_gpu_generates_from_an_adapter_with_a_narrow_copy_that_the_estimate_counts():
    hardware = Hardware("gpu", 1, 1)
    runtime = Runtime(platform="gpu", precision="bf16", interprets=True, hardware=hardware)
    model = make_trainer(trainer_config(lora=LoraConfig()), runtime).state_shapes().model
    copy = jax.eval_shape(lambda model: for_generation(model, runtime)[0], model)
    assert copy.adapter is None and copy.dense.mlp.up.dtype == "bfloat16"
    config = large_config(llama_8b, batch_size=1, lora=LoraConfig(), generates=True)
    assert estimate_memory(config, hardware, Parallelism(MeshShape(), remat=True)).total > (4 + 2) * 8e9


def test_a_dry_run_opens_no_accelerator_even_if_the_experiment_has_imported_jax():
    program = (
        "import jax; from marin_assets.training.dry_run.devices import start_jax_without_devices as start; start(); "
        "print(jax.config.jax_platforms, jax.config.jax_enable_compilation_cache)"
    )
    variables = os.environ | {"JAX_PLATFORMS": "", "JAX_ENABLE_COMPILATION_CACHE": "true"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) == "cpu False\n"


def test_a_model_of_the_users_own_is_not_said_to_be_rematerialized():
    config, hardware = trainer_config(model=CustomModel(Bigram)), Hardware("gpu", 1, 1, memory=1)
    assert not choose_parallelism(config, hardware, lambda choice: 2).remat


@dataclasses.dataclass(frozen=True)
class Tpu:
    id: int
    slice_index: int
    coords: tuple
    platform, device_kind, core_on_chip = "tpu", "TPU v5 lite", 0


@pytest.mark.parametrize(
    "shape",
    [
        *(MeshShape(slice=2, fsdp=64, **{axis: 4}) for axis in ("data", "expert", "sequence", "tensor")),
        MeshShape(2, 2, 16, 2, 2, 2),
        MeshShape(fsdp=256, tensor=2),
    ],
)
def test_two_slices_take_every_axis_and_only_the_outermost_crosses_them(shape, monkeypatch):
    places = itertools.product(range(2), range(16), range(16))
    devices = [Tpu(number, own, (x, y, 0)) for number, (own, x, y) in enumerate(places)]
    monkeypatch.setattr(sharding, "Mesh", lambda arranged, names: arranged)
    arranged = make_mesh(shape, devices)
    assert arranged.shape == shape and set(arranged.flat) == set(devices)
    assert [device.slice_index for device in arranged.flat] == [0] * 256 + [1] * 256


@dataclasses.dataclass
class Gpu:
    device_kind: str
    reported: float
    process_index: int = 0
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": int(self.reported * 2**30)}


@pytest.mark.parametrize(
    ("kind", "reported", "counted"),
    [("NVIDIA H100 80GB HBM3", 71.2, 70.4), ("NVIDIA H100 80GB HBM3", 35.6, 35), ("NVIDIA RTX 6000 Ada", 42.7, 42)],
)
def test_a_run_counts_on_the_memory_that_plan_does_unless_it_has_another_amount(kind, reported, counted, monkeypatch):
    devices = [Gpu(kind, reported, host) for host in (0, 0, 1, 1)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices[:2])
    hardware = describe_hardware(devices, 1)
    assert (hardware.neighbours, hardware.memory / 2**30) == (2, pytest.approx(counted))
    assert (hardware == requested_hardware(ResourceConfig.with_gpu("H100", 2, replicas=2))) == (counted == 70.4)


@pytest.mark.parametrize(("parameters", "fsdp"), [(8e9, 8), (70e9, 16)])
def test_six_hosts_evaluate_with_weights_that_are_really_split(parameters, fsdp, monkeypatch):
    devices = [Gpu("NVIDIA H100 80GB HBM3", 71.2, number // 8) for number in range(48)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices[:8])
    monkeypatch.setattr(language_model, "make_mesh", lambda shape, devices: shape)
    runtime = language_model.inference_runtime(devices, 1, "bf16", ModelSize(parameters, 4096))
    assert runtime.mesh == MeshShape(data=48 // fsdp, fsdp=fsdp)


def test_an_a100_is_told_by_its_memory():
    kinds = ["NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-40GB"]
    assert list(map(chip_of_kind, kinds)) == [GPUS["A100-80G"], GPUS["A100-80G"], GPUS["A100"]]


def test_muon_in_f32_keeps_the_highest_precision_on_an_accelerator():
    program = lowered_step(trainer_config(optimizer=MuonConfig()), Runtime(platform="gpu")).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert len(products) > 40 and np.all(["HIGHEST" in product for product in products])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MeshConfig(tensor=3).shape(8), "multiply to the 8 devices"),
        (lambda: MeshConfig(sequence=4, expert=4).shape(8), "multiply to the 8 devices"),
        (lambda: trainer_config().microbatch_rows("gpu", shards=8), "batch_size=4 cannot be split over 8 devices"),
        (lambda: trainer_config(mesh=MeshConfig(expert=2)), "the model has no experts"),
        (lambda: trainer_config(mesh=MeshConfig(expert=3), model=FAMILIES["deepseek"]), "divisor of the model's"),
        (lambda: trainer_config(mesh=MeshConfig(sequence=7)), "sequence must be a divisor of seq_len"),
        (lambda: ResourceConfig.with_gpu("MI300X"), "or 'auto' for any other GPU"),
    ],
)
def test_a_mesh_that_does_not_fit_is_explained(make, message):
    with pytest.raises(MarinError, match=message):
        make()
