"""Marin's tutorial: a tiny Llama trained on 1,000 stories from each file of TinyStories. It needs the Hub."""

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    Checkpoint,
    ResourceConfig,
    StepRunner,
    llama_nano,
    lower,
    marin_tokenizer,
    tokenized,
    train_lm,
)

stories = tokenized(
    name="tokenized/tinystories",
    source="roneneldan/TinyStories",
    tokenizer=marin_tokenizer,
    version="2026.06.28",
    sample_count=1000,
)


def build() -> ArtifactStep[Checkpoint]:
    return train_lm(
        name="checkpoints/marin-nano-tinystories",
        version="2026.06.28",
        model=llama_nano,
        optimizer=AdamConfig(learning_rate=6e-4, weight_decay=0.1),
        datasets={stories: 1.0},
        batch_size=4,
        seq_len=512,
        num_train_steps=100,
        z_loss_weight=None,
        evals=None,
        resources=ResourceConfig.with_cpu(),
    )


if __name__ == "__main__":
    StepRunner().run([lower(build())])
