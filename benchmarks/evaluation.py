"""Task evaluation beside the harness's own `hf` back end, on the same items and cores.

python benchmarks/evaluation.py ITEMS.jsonl... [--limit N]
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import measure

from marin_assets.data.items import read_items

MODEL = "HuggingFaceTB/SmolLM2-135M"


def _our_backend() -> Any:
    from marin_assets.lm.devices import keep_freed_memory

    keep_freed_memory()
    from marin_assets.inference.harness.model import HarnessModel
    from marin_assets.inference.language_model import LanguageModel
    from marin_assets.inference.model_files import ModelFiles
    from marin_assets.lm.sharding import Runtime

    return HarnessModel(LanguageModel.load(ModelFiles.on_hub(MODEL, "main"), Runtime()), lambda done, total: None)


def _their_backend(batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would leave out the rule for digits that the model's tokenizer.json has.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    return HFLM(pretrained=MODEL, tokenizer=tokenizer, device="cpu", dtype="float32", batch_size=batch_size)


def run_side(make_backend: Callable[[], Any], paths: list[Path], limit: int) -> dict[str, Any]:
    """Our compilation falls within the time of the first file."""
    from lm_eval.api.instance import Instance

    backend, figures = make_backend(), {}
    for path in paths:
        items = read_items(str(path))[:limit]
        pairs = [
            (item.get("query") or item["context"], f" {text}")
            for item in items
            for text in item.get("choices") or [item["continuation"]]
        ]
        began = time.perf_counter()
        answers = backend.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
        seconds = time.perf_counter() - began
        figures[path.stem] = {"items": len(items), "seconds": seconds, "scores": [score for score, _ in answers]}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=lambda text: Path(text).resolve(), nargs="+")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32], help="Of the peer. Its best counts.")
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side is not None:
        backend = (lambda: _their_backend(options.side)) if options.side else _our_backend
        print(json.dumps(run_side(backend, options.files, options.limit)))
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), *options.files, "--limit", str(options.limit), "--side"]
        ours, *peers = (measure([*command, str(side)], Path(folder)) for side in [0, *options.batch_sizes])
    print("| Items | marin-assets, items/s | `hf`, items/s | Ratio | Largest difference |\n|---|---|---|---|---|")
    for label, names in [*((name, [name]) for name in ours.figures), ("All", list(ours.figures))]:
        count = sum(ours.figures[name]["items"] for name in names)
        own = count / sum(ours.figures[name]["seconds"] for name in names)
        best = count / sum(min(peer.figures[name]["seconds"] for peer in peers) for name in names)
        pairs = (zip(ours.figures[name]["scores"], peers[0].figures[name]["scores"], strict=True) for name in names)
        difference = max(abs(first - second) for each in pairs for first, second in each)
        print(f"| {label} | {own:.2f} | {best:.2f} | {own / best:.2f} | {difference:.1e} |")
    for label, side in zip(
        ["marin-assets", *(f"hf, batch {n}" for n in options.batch_sizes)], [ours, *peers], strict=True
    ):
        print(f"{label}: {side.seconds:.0f} s as a whole process, {side.peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
