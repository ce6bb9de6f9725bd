"""DataComp-LM's 1B/1x baseline: 28.8 billion tokens of DCLM, StarCoder and Proof Pile 2. It needs the `eval` extra.

With ACCELERATOR=tpu or gpu it downloads hundreds of gigabytes and costs real money. By default it is a reduced run
for a CPU.
"""

from marin_assets import AdamConfig, ArtifactStep, ResourceConfig, StepRunner, llama_1b, train_lm
from marin_assets.experiments._pretraining import VERSION, Scale

# The weights are the corpora's trillions of tokens. Of DCLM, the run draws less than one hundredth.
MIXTURE = {"dclm-3-percent": 3.8, "starcoder": 0.25, "proof-pile-2": 0.055}
DEVICES = {
    "tpu": ResourceConfig.with_tpu("v4-128", cpu=32, ram="128g"),
    "gpu": ResourceConfig.with_gpu("H100", 8, replicas=4, cpu=32, ram="256g"),
}


def build() -> ArtifactStep:
    scale = Scale.from_environment()
    return train_lm(
        name=f"checkpoints/dclm-1b-1x-{scale.accelerator}",
        version=VERSION,
        datasets=scale.mixture(MIXTURE),
        optimizer=AdamConfig(learning_rate=3e-3, weight_decay=0.033, warmup=2 if scale.is_reduced else 5000),
        z_loss_weight=1e-4,
        **scale.training(llama_1b, batch_size=256, steps=54_931, devices=DEVICES),
    )


if __name__ == "__main__":
    StepRunner().run([build()])
