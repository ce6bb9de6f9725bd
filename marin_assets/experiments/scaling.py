"""A scaling suite that fits a laptop: five sizes at each of three budgets, and a forecast. It needs no network.

The text is the source of Python's standard library. There is little of it, and a large vocabulary would outweigh the
layers of models this small, so it gets a tokenizer of 512 tokens.
"""

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    LlamaConfig,
    ResourceConfig,
    StepRunner,
    scaling_suite,
    tokenized,
    train_lm,
    train_tokenizer,
)
from marin_assets.experiments._python_text import PYTHON, VERSION, python_source

NAME = f"scaling/{PYTHON}"
BUDGETS = [4e10, 8e10, 1.6e11]


def base_run() -> ArtifactStep:
    raw = python_source(name=f"raw/{PYTHON}-source", version=VERSION)
    tokenizer = train_tokenizer(f"{NAME}-bpe", raw / "train.jsonl", 512, VERSION)
    cache = tokenized(f"{NAME}-tokens", raw / "train.jsonl", tokenizer, VERSION, validation=raw / "validation.jsonl")
    return train_lm(
        name=f"{NAME}-runs",
        version=VERSION,
        model=LlamaConfig(64, hidden_dim=32, intermediate_dim=96, num_heads=2, num_kv_heads=2, num_layers=2),
        optimizer=AdamConfig(learning_rate=1.2e-2, beta2=0.99, warmup=0.1, lr_schedule="linear", min_lr_ratio=0),
        datasets={cache: 1.0},
        batch_size=8,
        num_train_steps=1000,
        eval_every=10_000,
        resources=ResourceConfig.with_cpu(cpu=1),  # So that they train side by side.
    )


def build(forecast: float = 1e12) -> ArtifactStep:
    """The text would not last for a run of much more than that."""
    return scaling_suite(f"{NAME}-fit", base_run(), BUDGETS, tokens_per_parameter=10, forecast=forecast)


if __name__ == "__main__":
    StepRunner().run([build()])
