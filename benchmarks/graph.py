"""Loading and planning a large graph, beside the time that importing Dagster takes."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import QUIET_ENVIRONMENT

from marin_assets import storage
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.experiments import load_experiments

REPEATS = 3
EXPERIMENT = """
from pathlib import Path
from marin_assets import *

@step
def make(output, *, number, source=None):
    Path(output, "part.txt").write_text(str(number))

def build():
    raws = [make(name=f"raw/{n}", version="dev", number=n) for n in range(COUNT // 10)]
    if not TRAINS:
        return [make(name=f"next/{n}", version="dev", number=n, source=raws[n // 9]) for n in range(9 * len(raws))]
    caches = [tokenized(f"tokenized/{n}", raw, "./tokenizer", "dev") for n, raw in enumerate(raws)]
    settings = dict(model=llama_nano, batch_size=4, num_train_steps=100)
    return [
        train_lm(f"checkpoints/{n}", "dev", datasets={caches[n // 8]: 1}, seed=n, **settings)
        for n in range(8 * len(raws))
    ]
"""
LOAD = "from marin_assets.definitions import defs; defs.get_repository_def().load_all_definitions()"


def write_experiment(count: int, trains: bool) -> str:
    path = Path(f"graph_{count}_{trains}.py")
    path.write_text(EXPERIMENT.replace("COUNT", str(count)).replace("TRAINS", str(trains)))
    return str(path)


def process_seconds(code: str, experiment: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", code],
        check=True,
        env={**os.environ, **QUIET_ENVIRONMENT, "MARIN_EXPERIMENTS": experiment},
    )
    return time.perf_counter() - started


def fill_store(store: Store, experiment: str) -> None:
    """Build one artifact for real and copy its folder for the others, with their own names and fingerprints."""
    handles = lineage(load_experiments([experiment]))
    list(Coordinator(store, handles[:2]).run())
    for handle in handles[2:]:
        model = store.folder(handles[len(handle.inputs)].name, "dev").path
        folder = shutil.copytree(model, store.folder(handle.name, "dev").path)
        record = storage.read_json(f"{folder}/artifact.json")
        ancestors = {parent.name: next(iter(record["ancestors"].values())) for parent in handle.inputs}
        changes = {
            "name": handle.name,
            "fingerprint": handle.fingerprint,
            "ancestors": ancestors,
            "inputs": list(ancestors),
        }
        Path(folder, "artifact.json").write_text(json.dumps(record | changes))


def plan_cost(store: Store, experiment: str) -> tuple[float, float]:
    """Seconds, and requests to the store for each artifact, with everything cached."""
    targets, paths, filesystem = load_experiments([experiment]), [], storage.filesystem
    storage.filesystem = lambda path: paths.append(path) or filesystem(path)
    started = time.perf_counter()
    plan = Planner(store).plan(targets)
    seconds, storage.filesystem = time.perf_counter() - started, filesystem
    assert {decision.action for decision in plan} == {"cached"}
    return seconds, sum(path.startswith(store.prefix) for path in paths) / len(plan)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        experiment = write_experiment(1000, trains=True)
        pairs = [[process_seconds(code, experiment) for code in ("import dagster", LOAD)] for _ in range(REPEATS)]
        importing, loading = map(statistics.median, zip(*pairs, strict=True))
        print(f"`import dagster` takes {importing:.2f} s.")
        print(f"1,000 assets load in {loading:.2f} s, {loading / importing:.1f} times that.\n")
        print("| Artifacts | Planning, seconds | Milliseconds each | Store requests each |\n|---|---|---|---|")
        store = Store(f"{folder}/store", "benchmark")
        fill_store(store, write_experiment(4000, trains=False))
        for count in (250, 1000, 4000):
            seconds, requests = min(plan_cost(store, write_experiment(count, trains=False)) for _ in range(REPEATS))
            print(f"| {count:,} | {seconds:.2f} | {1000 * seconds / count:.2f} | {requests:g} |")


if __name__ == "__main__":
    main()
