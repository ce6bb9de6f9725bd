"""What the large recipes share: their corpora, their evaluations, and their reduced size for a CPU."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from marin_assets import (
    ArtifactStep,
    EvalConfig,
    LlamaConfig,
    MarinError,
    ResourceConfig,
    hf_download,
    marin_tokenizer,
    tokenized,
)

VERSION = "2026.12.25"
DCLM = ("mlfoundations/dclm-baseline-1.0", "a3b142c")
DOLMINO = ("allenai/dolmino-mix-1124", "bb54cab")
# The repository, its revision, the files and the text's field.
CORPORA = {
    "dclm-baseline": (*DCLM, "**/*.jsonl.zst", "text"),
    "dclm-3-percent": (*DCLM, "global-shard_01_of_10/local-shard_[012]_of_10/*.jsonl.zst", "text"),
    "starcoder": ("bigcode/starcoderdata", "9fc30b5", "*/*.parquet", "content"),
    "proof-pile-2": ("EleutherAI/proof-pile-2", "901a927", "*/train/*.jsonl.zst", "text"),
    "dolmino-dclm": (*DOLMINO, "data/dclm/**/*.json.zst", "text"),
    "dolmino-pes2o": (*DOLMINO, "data/pes2o/**/*.json.gz", "text"),
    "dolmino-stackexchange": (*DOLMINO, "data/stackexchange/**/*.json.gz", "text"),
    "dolmino-wiki": (*DOLMINO, "data/wiki/**/*.json.gz", "text"),
    "finemath": ("HuggingFaceTB/finemath", "main", "finemath-3plus/*.parquet", "text"),
}
PALOMA = (
    *("c4_en", "wikitext_103", "4chan_meta_sep", "c4_100_domains", "dolma-v1_5", "dolma_100_programing_languages"),
    *("dolma_100_subreddits", "falcon-refinedweb", "gab", "m2d2_s2orc_unsplit", "m2d2_wikipedia_unsplit"),
    *("manosphere_meta_sep", "mc4", "ptb", "redpajama", "twitterAAE_HELM_fixed"),
)
TASKS = ("piqa", "arc_easy", "arc_challenge", "hellaswag", "winogrande", "openbookqa", "boolq", "lambada_openai")


@dataclass(frozen=True)
class Scale:
    accelerator: str

    @classmethod
    def from_environment(cls) -> "Scale":
        if (accelerator := os.environ.get("ACCELERATOR") or "cpu") not in ("cpu", "gpu", "tpu"):
            raise MarinError(f"ACCELERATOR must be cpu, gpu or tpu, not {accelerator!r}")
        return cls(accelerator)

    @property
    def is_reduced(self) -> bool:
        return self.accelerator == "cpu"

    def _tokens(self, name: str, repository: str, revision: str, files: str, key: str, workers: int) -> ArtifactStep:
        size: dict[str, Any] = {"max_files": 1, "sample_count": 200} if self.is_reduced else {}
        resources = None if self.is_reduced else ResourceConfig.with_cpu(cpu=2, ram="8g", replicas=workers)
        name += "-sample" * self.is_reduced
        raw = hf_download(
            f"raw/{name}", repository, revision, version=VERSION, urls_glob=files, resources=resources, **size
        )
        return tokenized(f"tokenized/{name}", raw, marin_tokenizer, VERSION, text_key=key, resources=resources)

    def mixture(self, weights: dict[str, float]) -> dict[ArtifactStep, float]:
        return {self._tokens(name, *CORPORA[name], workers=32): weight for name, weight in weights.items()}

    def training(
        self, model: LlamaConfig, batch_size: int, steps: int, devices: dict[str, ResourceConfig]
    ) -> dict[str, Any]:
        """Arguments of `train_lm`, which validate on Paloma and run the tasks every 10,000 steps."""
        validation = [
            self._tokens(f"paloma/{name}", "allenai/paloma", "65cd6fc", f"{name}/val/val*.jsonl.gz", "text", workers=1)
            for name in PALOMA[: 2 if self.is_reduced else None]
        ]
        if self.is_reduced:
            groups = model.num_heads // model.num_kv_heads
            shape = {"hidden_dim": 32, "intermediate_dim": 128, "num_heads": 4, "num_kv_heads": 4 // groups}
            model = dataclasses.replace(model, **shape, max_seq_len=128, num_layers=2)  # type: ignore[arg-type]
        return {
            "model": model,
            "batch_size": 4 if self.is_reduced else batch_size,
            "num_train_steps": 20 if self.is_reduced else steps,
            "precision": "f32" if self.is_reduced else "bf16",
            "validation": validation,
            "max_eval_batches": 2 if self.is_reduced else None,
            "evals": EvalConfig(TASKS[:1], every=10, limit=8) if self.is_reduced else EvalConfig(TASKS, every=10_000),
            "resources": devices.get(self.accelerator),
        }
