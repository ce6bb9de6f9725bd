"""A Speedrun that fits a laptop: AdamW against Muon at two sizes, on Python's library. It needs no network.

The data and its order are fixed. To enter, add a model, an optimizer or a budget of your own.
"""

from marin_assets import AdamConfig, ArtifactStep, LlamaConfig, MuonConfig, StepRunner, leaderboard, speedrun, train_lm
from marin_assets.experiments._python_text import PYTHON, VERSION, token_caches

SIZES = {
    "small": (LlamaConfig(128, hidden_dim=48, intermediate_dim=128, num_heads=2, num_kv_heads=2, num_layers=2), 200),
    "medium": (LlamaConfig(128, hidden_dim=96, intermediate_dim=256, num_heads=2, num_kv_heads=2, num_layers=2), 500),
}
OPTIMIZERS = {
    "adamw": AdamConfig(learning_rate=6e-3, warmup=0.05),
    "muon": MuonConfig(learning_rate=0.02, adam_lr=6e-3, warmup=0.05),
}


def build() -> ArtifactStep:
    data, entries = token_caches()["source"], []
    for size, (model, steps) in SIZES.items():
        for kind, optimizer in OPTIMIZERS.items():
            name = f"{PYTHON}-{size}-{kind}"
            checkpoint = train_lm(
                name=f"speedrun/checkpoints/{name}",
                version=VERSION,
                model=model,
                optimizer=optimizer,
                datasets={data: 1.0},
                validation=[],
                batch_size=8,
                num_train_steps=steps,
                seed=42,
            )
            entries.append(speedrun(f"speedrun/{name}", checkpoint, data, VERSION))
    return leaderboard(f"speedrun/{PYTHON}-leaderboard", entries, VERSION)


if __name__ == "__main__":
    StepRunner().run([build()])
