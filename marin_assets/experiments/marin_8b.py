"""An 8B Llama after Marin's: 2.7T tokens of the DCLM mixture, then 1T of better data while the learning rate decays.

The cool-down follows Marin's first one, with sources from the Hub in the place of Dolma's, and less of those that
are smaller. Unlike that run, this keeps one batch size and one plateau, and has a z-loss from the start. It needs
the `eval` extra.

With ACCELERATOR=tpu or gpu it downloads terabytes and costs a fortune. By default it is a reduced run for a CPU.
"""

from marin_assets import AdamConfig, ArtifactStep, ResourceConfig, StepRunner, llama_8b, train_lm
from marin_assets.experiments._pretraining import VERSION, Scale

DEVICES = {
    "tpu": ResourceConfig.with_tpu("v5litepod-256", slice_count=2, cpu=32, ram="128g"),
    "gpu": ResourceConfig.with_gpu("H100", 8, replicas=32, cpu=32, ram="256g"),
}
BATCH_SIZE, STABLE_TOKENS, COOLING_TOKENS = 1024, 2.7e12, 1e12
STABLE_MIXTURE = {"dclm-baseline": 3.8, "starcoder": 0.25, "proof-pile-2": 0.055}
COOLING_MIXTURE = {
    "dolmino-dclm": 71.5,
    "dolmino-pes2o": 10.8,
    "proof-pile-2": 8.2,
    "finemath": 6.3,
    "dolmino-stackexchange": 0.3,
    "starcoder": 2.2,
    "dolmino-wiki": 0.7,
}


def build() -> ArtifactStep:
    scale, tokens = Scale.from_environment(), STABLE_TOKENS + COOLING_TOKENS
    training = scale.training(llama_8b, BATCH_SIZE, round(tokens / (BATCH_SIZE * llama_8b.max_seq_len)), DEVICES)
    cooling = round(training["num_train_steps"] * COOLING_TOKENS / tokens)
    warmup = 2 if scale.is_reduced else 1000
    return train_lm(
        name=f"checkpoints/marin-8b-{scale.accelerator}",
        version=VERSION,
        datasets=[
            (0, scale.mixture(STABLE_MIXTURE)),
            (training["num_train_steps"] - cooling, scale.mixture(COOLING_MIXTURE)),
        ],
        optimizer=AdamConfig(learning_rate=1e-3, weight_decay=0.05, lr_schedule="wsd", warmup=warmup, decay=cooling),
        z_loss_weight=1e-4,
        keep_checkpoint_every=20_000,
        **training,
    )


if __name__ == "__main__":
    StepRunner().run([build()])
