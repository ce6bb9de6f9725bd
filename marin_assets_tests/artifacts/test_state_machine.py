"""Random histories of one store and two projects: what is served equals a clean build, or is refused with the cause."""

import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest

from marin_assets import adopt
from marin_assets.cli.gc import gc
from marin_assets.cli.verify import verify
from marin_assets.orchestration.building.events import Finished
from marin_assets_tests.support.costly import costly
from marin_assets_tests.support.kills import killed_after
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import shout

pytestmark = pytest.mark.usefixtures("quick_workers")

SEEDS = int(os.environ.get("STORE_TEST_SEEDS", 6))
CAUSES = "it was built from something else|it is damaged|its input .* is damaged|its worker was stopped"


class Lab:
    """Two projects, each with a file and a rate of its own, that build the same names in one store."""

    def __init__(self, project, command, monkeypatch, seed):
        self.project, self.command, self.monkeypatch, self.random = project, command, monkeypatch, random.Random(seed)
        monkeypatch.setenv("MARIN_PREFIX", project.store.prefix)
        self.settings = {name: {"text": "one", "rate": 1, "every": None} for name in ("first", "second")}
        self.versions = [VERSION, VERSION, "dev", "dev"] if seed % 3 else [["dev"] * 4, [VERSION] * 4][seed % 2]
        for name in self.settings:
            project.write(f"{name}/in.txt", "one")
        self.switch()

    def graph(self):
        raw = adopt("raw", "in.txt", self.versions[0])
        data = shout(name="data", version=self.versions[1], source=raw)
        model = costly("model", self.versions[2], data=data, rate=self.now["rate"], every=self.now["every"])
        return raw, data, model, shout(name="report", version=self.versions[3], source=model)

    def clean_build(self):
        text = self.now["text"]
        model = f"{self.now['rate']} {text.upper()}"
        return {"raw": text, "data": text.upper(), "model": model, "report": model}

    def switch(self):
        name = self.random.choice(sorted(self.settings))
        self.now = self.settings[name]
        self.monkeypatch.chdir(self.project.root / name)

    def edit(self):
        key, values = self.random.choice([("text", ["one", "two"]), ("rate", [1, 2]), ("every", [None, 5])])
        self.now[key] = self.random.choice(values)
        if key == "text":
            Path("in.txt").write_text(self.now["text"])

    def bump(self):
        self.versions = [v if v == "dev" else f"{VERSION}.{self.random.randint(1, 2)}" for v in self.versions]

    def run(self, causes=CAUSES):
        run = self.project.try_build(self.random.choice(self.graph()[1:]))
        for event in (event for event in run.events if isinstance(event, Finished)):
            path = Path(event.decision.path)
            assert (path if path.is_file() else path / "data.txt").read_text() == self.clean_build()[event.handle.name]
        for message in run.failed.values():
            assert re.match(causes, message), message

    def stop(self):
        Path("stop").touch()
        self.run()
        os.remove("stop")

    def kill(self):
        with killed_after(self.monkeypatch, self.random.randrange(50)):
            self.run(CAUSES + "|.*killed")

    def damage(self):
        store = Path(self.project.store.prefix)
        files = [path for name in ("data.txt", "artifact.json") for path in sorted(store.rglob(name))]
        if files:
            path = self.random.choice(files)
            time.sleep(0.01)  # A tick of the disk's clock.
            if path.name == "data.txt" and self.random.random() < 0.3:
                path.unlink()
            else:
                path.write_bytes(b"?" * self.random.choice([1, path.stat().st_size]))

    def repair(self):
        self.command(verify, "--repair")
        self.command(verify)

    def delete(self):
        shutil.rmtree(self.project.path(self.random.choice(self.graph())), ignore_errors=True)

    def collect(self):
        self.command(gc, "--attempts", "--delete")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_is_served_equals_a_clean_build(project, command, monkeypatch, seed):
    lab = Lab(project, command, monkeypatch, seed)
    weights = {"run": 6, "edit": 4, "kill": 3, "stop": 2, "damage": 2, "repair": 2, "switch": 1, "delete": 1}
    weights |= {"bump": 0.5, "collect": 0.5}
    for action in lab.random.choices(list(weights), list(weights.values()), k=60):
        print(action)
        getattr(lab, action)()
    # No history leaves the store stuck.
    lab.repair()
    lab.versions = [version if version == "dev" else "2027.01.01" for version in lab.versions]
    project.build(report := lab.graph()[-1])
    assert (project.path(report) / "data.txt").read_text() == lab.clean_build()["report"]
