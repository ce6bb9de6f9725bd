"""A smoke test of a device: 100 steps of a small Llama. It prints the plan unless --run is given.

python -m marin_assets.experiments.train_tiny_model --dataset wikitext --device h100x8 --version dev --run
"""

import argparse
import sys

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    MarinError,
    ResourceConfig,
    StepRunner,
    llama_150m,
    llama_nano,
    marin_tokenizer,
    pretokenized,
    tokenized,
    train_lm,
)

DATA_VERSION = "2026.06.28"
DATASETS = {
    "tinystories": "roneneldan/TinyStories",
    "wikitext": "dlwh/wikitext_2_detokenized",
    "fineweb-edu": "marin-community/fineweb-edu-pretokenized-10M",
}
BATCH_SIZES = {"cpu": 4, "h100x1": 32, "h100x8": 256, "gb200x1": 32, "gb200x4": 128, "v5litepod-16": 128, "v6e-4": 32}


def build(dataset: str = "tinystories", device: str = "cpu", version: str = "dev", steps: int = 100) -> ArtifactStep:
    if dataset == "fineweb-edu":
        data = pretokenized("tokenized/fineweb-edu-10M", DATASETS[dataset], marin_tokenizer, DATA_VERSION)
    else:
        data = tokenized(f"tokenized/{dataset}", DATASETS[dataset], marin_tokenizer, DATA_VERSION, sample_count=1000)
    return train_lm(
        name=f"checkpoints/tiny-{dataset}-{device}",
        version=version,
        model=llama_150m if dataset == "fineweb-edu" else llama_nano,
        optimizer=AdamConfig(learning_rate=6e-4, weight_decay=0.1),
        datasets={data: 1.0},
        batch_size=BATCH_SIZES[device],
        num_train_steps=steps,
        max_eval_batches=4,
        precision="f32" if device == "cpu" else "bf16",
        tags=["smoke", dataset, device],
        resources=ResourceConfig.with_device(device)
        if device == "cpu"
        else ResourceConfig.with_device(device, cpu=8, ram="64g"),
    )


def main() -> None:
    command = "python -m marin_assets.experiments.train_tiny_model"
    parser = argparse.ArgumentParser(command, description=__doc__.partition("\n")[0])
    parser.add_argument("--dataset", choices=DATASETS, default="tinystories")
    parser.add_argument("--device", choices=BATCH_SIZES, default="cpu", help="MARIN_CLUSTER says where to find it")
    parser.add_argument("--version", required=True, help="of the checkpoint: dev, or a date such as 2026.06.28")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--run", action="store_true")
    options = parser.parse_args()
    try:
        StepRunner().run(
            build(options.dataset, options.device, options.version, options.steps), dry_run=not options.run
        )
    except MarinError as error:
        sys.exit(f"error: {error}")
    if not options.run:
        print("\nThat is the plan. Add --run to carry it out.")


if __name__ == "__main__":
    main()
