"""DataComp-LM's 1B/1x baseline: 28.8 billion tokens of DCLM, StarCoder and Proof Pile 2. It needs the `eval` extra.

With ACCELERATOR=tpu or gpu it downloads terabytes and costs real money. By default it is a reduced run for a CPU.
"""

from marin_assets import AdamConfig, ArtifactStep, ResourceConfig, StepRunner, llama_1b, train_lm
from marin_assets.experiments._pretraining import DCLM_MIXTURE, VERSION, Scale

DEVICES = {
    "tpu": ResourceConfig.with_tpu("v4-128", cpu=32, ram="128g"),
    "gpu": ResourceConfig.with_gpu("H100", 8, replicas=4, cpu=32, ram="256g"),
}


def build() -> ArtifactStep:
    scale = Scale.from_environment()
    return train_lm(
        name=f"checkpoints/dclm-1b-1x-{scale.accelerator}",
        version=VERSION,
        datasets=scale.mixture(DCLM_MIXTURE),
        optimizer=AdamConfig(learning_rate=3e-3, weight_decay=0.033, warmup=2 if scale.is_reduced else 5000),
        z_loss_weight=1e-4,
        **scale.training(llama_1b, batch_size=256, steps=54_931, devices=DEVICES),
    )


if __name__ == "__main__":
    StepRunner().run([build()])
