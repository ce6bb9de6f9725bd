"""Loading, planning and running a large graph. docs/benchmarks.md has the method."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import QUIET_ENVIRONMENT, measure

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
        numbers = range(9 * len(raws))
        return raws + [make(name=f"next/{n}", version="dev", number=n, source=raws[n // 9]) for n in numbers]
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


def process_seconds(python: str, code: str, experiment: str) -> float:
    return measure([python, "-c", code], Path.cwd(), {"MARIN_EXPERIMENTS": experiment}).seconds


def fill_store(store: Store, experiment: str) -> None:
    """Build one artifact for real and copy its folder for the others, with their own names and fingerprints."""
    handles = lineage(load_experiments([experiment]))
    models = [handles[0], next(handle for handle in handles if handle.inputs)]
    list(Coordinator(store, models).run())
    for handle in (handle for handle in handles if handle not in models):
        model = store.folder(models[len(handle.inputs)].name, "dev").path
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


def report_loading(earlier_python: str | None) -> None:
    experiment = write_experiment(1000, trains=True)
    sides = [
        (sys.executable, "import dagster"),
        (sys.executable, LOAD),
        *[(earlier_python, LOAD)] * bool(earlier_python),
    ]
    rounds = [[process_seconds(str(python), code, experiment) for python, code in sides] for _ in range(REPEATS)]
    importing, loading, *earlier = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"1,000 assets load in {loading:.2f} s, {loading / importing:.1f} times `import dagster` ({importing:.2f} s)."
    )
    for seconds in earlier:
        print(f"That is {loading / seconds:.2f} times the earlier release's {seconds:.2f} s.")


def report_planning() -> None:
    print("\n| Artifacts | Planning, seconds | Milliseconds each | Store requests each |\n|---|---|---|---|")
    store = Store(os.path.abspath("store"), "benchmark")
    fill_store(store, write_experiment(4000, trains=False))
    for count in (250, 1000, 4000):
        seconds, requests = min(plan_cost(store, write_experiment(count, trains=False)) for _ in range(REPEATS))
        print(f"| {count:,} | {seconds:.2f} | {1000 * seconds / count:.2f} | {requests:g} |")


def run_seconds(count: int) -> list[float]:
    """A run that builds every step, and one that finds them all cached."""
    command = [sys.executable, "-m", "marin_assets.cli", "run", write_experiment(count, trains=False)]
    places = {"MARIN_PREFIX": f"store-{count}", "DAGSTER_HOME": os.path.abspath(f"dagster-{count}")}
    return [measure(command, Path.cwd(), places).seconds for _ in range(2)]


def report_running() -> None:
    print("\n| Run | 100 steps, seconds | 1,000 steps, seconds | Ratio |\n|---|---|---|---|")
    for title, few, many in zip(("Built", "Cached"), run_seconds(100), run_seconds(1000), strict=True):
        print(f"| {title} | {few:.1f} | {many:.1f} | {many / few:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=os.path.abspath, help="a Python with an earlier release, to load beside")
    arguments = parser.parse_args()
    os.environ.update(QUIET_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        report_loading(arguments.earlier)
        report_planning()
        report_running()


if __name__ == "__main__":
    main()
