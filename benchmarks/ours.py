"""Our side of the training benchmark, written as a user would: `python ours.py nano|30m CORPUS TOKENIZER`."""

import json
import statistics
import sys
from pathlib import Path

from marin_assets import AdamConfig, StepRunner, llama_30m, llama_nano, tokenized, train_lm

WORK = {"nano": (llama_nano, 4, 100), "30m": (llama_30m, 8, 8)}
VERSION = "2026.06.28"

if __name__ == "__main__":
    work, corpus, tokenizer = sys.argv[1:]
    model, batch_size, steps = WORK[work]
    tokens = tokenized("tokenized/corpus", corpus, tokenizer, VERSION, sample_count=1000)
    checkpoint = train_lm(
        f"checkpoints/{work}",
        VERSION,
        model=model,
        optimizer=AdamConfig(learning_rate=6e-4, weight_decay=0.1),
        datasets={tokens: 1.0},
        batch_size=batch_size,
        num_train_steps=steps,
    )
    (path,) = StepRunner().run([checkpoint])
    rows = [json.loads(line) for line in Path(path, "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(row["tokens_per_second"] for row in rows[2:])
    loading = statistics.median(row["data_seconds"] for row in rows[2:]) * speed / (batch_size * model.max_seq_len)
    print(json.dumps({"tokens_per_second": speed, "loading_share": loading, "final_loss": rows[-1]["loss"]}))
