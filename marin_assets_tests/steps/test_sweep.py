import csv
import dataclasses
import json
import xml.etree.ElementTree as xml

import numpy as np
import pytest

from marin_assets import (
    AdamConfig,
    MarinError,
    MuonConfig,
    ResourceConfig,
    llama_nano,
    sweep,
    tokenized,
    train_lm,
    visuals,
)
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.graph.recipe import KnownFiles
from marin_assets_tests.steps.test_train import MODEL, checkpoint
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences


def test_a_grid_gives_a_checkpoint_for_each_point_on_shared_data(cache):
    grid = {
        "optimizer": {"adam": AdamConfig(), "muon": MuonConfig()},
        "model.num_heads": [2, 8],
        "optimizer.warmup": [3],
    }
    comparison = sweep("sweeps/a", checkpoint({cache: 1}, run_id="id"), grid)
    points = {point.name: point.recipe for point in comparison.inputs}
    recipe = points["checkpoints/a/num_heads-8_optimizer-muon_warmup-3"]
    assert (recipe.model.num_heads, recipe.optimizer) == (8, MuonConfig(warmup=3))
    assert len(points) == len({recipe.run_id for recipe in points.values()}) == 4
    assert len(lineage([comparison])) == 6


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"optimizer.lr": [1]}, "no field optimizer.lr. Did you mean 'optimizer.learning_rate'"),
        ({"batchsize": [1]}, "no field batchsize. Did you mean 'batch_size'"),
        ({"optimizer.xyz": [1]}, "no field optimizer.xyz. There are: learning_rate"),
        ({"optimizer.learning_rate": [-1]}, "learning_rate must be"),
        ({"seed.x": [1]}, "has no fields"),
        ({"seed": 1}, "non-empty list"),
        ({"seed": [1, 1]}, "free of repeats"),
        ({"seed": [1000, 1e3]}, "free of repeats"),
        ({"seed": np.array([1.5])}, "seed must be an integer"),
        ({"seed": np.array([])}, "non-empty list"),
        ({"seed": range(200), "batch_size": range(1, 200)}, "more than the limit"),
        ({}, "grid must be"),
        ([], "grid must be"),
        ([{"seed": 1}, 2], "grid must be"),
        ([{"seed": 1000}, {"seed": 1e3}], "free of repeats"),
        ([{"optimizer.lr": 1}], "Did you mean 'optimizer.learning_rate'"),
        ([{"seed": 1}] * 10_001, "more than the limit"),
    ],
)
def test_a_bad_grid(cache, grid, message):
    with pytest.raises(MarinError, match=message):
        sweep("sweeps/a", checkpoint({cache: 1}), grid)


def test_arrays_and_whole_floats_name_the_same_points_as_plain_lists(cache):
    def points(grid):
        comparison = sweep("sweeps/a", checkpoint({cache: 1}, run_id="id"), grid)
        return comparison.fingerprint, {run.name: (run.fingerprint, run.recipe.run_id) for run in comparison.inputs}

    plain = {"num_train_steps": [10, 1000], "model.head_dim": [4, 8], "optimizer.warmup": [2.0], "remat": [True]}
    assert "checkpoints/a/head_dim-4_num_train_steps-1000_warmup-2.0_remat-True" in points(plain)[1]
    assert points({field: np.array(values) for field, values in plain.items()}) == points(plain)
    assert points(plain | {"num_train_steps": [1e1, 1e3], "model.head_dim": np.linspace(4, 8, 2)}) == points(plain)
    assert list(points({"seed": {"1.0": 1.0}})[1]) == ["checkpoints/a/seed-1.0"]


@pytest.mark.slow
def test_the_comparison_ranks_the_runs_and_a_report_shows_it(project, cache, small_tokenizer):
    code = f"""
        from marin_assets import *
        def build():
            cache = tokenized("tokenized/a", "train.jsonl", "{small_tokenizer}", "dev")
            base = train_lm("runs", "dev", model=LlamaConfig(32, 16, 16, 2, 2, 1), datasets={{cache: 1}},
                            batch_size=4, num_train_steps=30)
            return sweep("compared", base, {{"optimizer.learning_rate": [1e-4, 2e-2]}})
    """
    project.write("exp.py", code)
    output = project.cli("run", "exp.py")
    assert "optimizer.learning_rate" in output
    assert "Sample more" not in output, "none of the runs is the result"
    folder = project.root / "store/users/tester/compared/dev"
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert [row["optimizer.learning_rate"] for row in rows] == ["0.02", "0.0001"]
    assert float(rows[0]["final_loss"]) == project.cli_json("show", rows[0]["checkpoint"])["summary"]["final_loss"]
    assert len(xml.parse(folder / "loss.svg").findall("{*}polyline")) == 2
    difference = project.cli_json("diff", *(row["checkpoint"] for row in rows))
    assert (difference["config"], difference["data"]) == ({"optimizer.learning_rate": ["0.02", "0.0001"]}, {})
    assert "final_loss" in difference["results"]
    project.cli("report", "exp.py")
    assert (project.root / "report.html").read_text().count("<polyline") == 2 * 4  # For wide and narrow screens.


@pytest.mark.parametrize(
    "points", [[(1, 2.0)], [(1, 2.0), (2, 2.0)], [(step, 1 / step) for step in range(1, 100_000)]], ids=len
)
def test_any_curve_makes_a_small_valid_picture_whose_labels_stay_text(points):
    svg = visuals.chart_svg(visuals.chart({"<a> & \x01": points, "b": points}, x="step", y="loss"))
    assert "<a> & " in [text.text for text in xml.fromstring(svg).findall("{*}text")]
    assert len(svg) < 10_000


def test_runs_on_different_data_need_one_validation_set():
    first, second = (tokenized(name, "a.txt", "./tokenizer", "dev") for name in "ab")
    base = train_lm("c", "dev", model=llama_nano, datasets={first: 1}, batch_size=1, num_train_steps=1)
    with pytest.raises(MarinError, match="one validation= for all"):
        sweep("d", base, {"datasets": [{first: 1}, {second: 1}]})


def test_a_point_has_the_recipe_of_the_train_lm_call_with_its_argument(cache):
    other = tokenized("tokenized/b", "b.txt", "./tokenizer", VERSION)
    stages, shorter = [(0, {cache: 1}), (0.5, {other: 1})], dataclasses.replace(MODEL, max_seq_len=32)
    rows = [
        ({"datasets": stages}, "datasets", {other: 1}, None),
        ({"datasets": stages}, "datasets", [(0, {other: 1}), (10, {cache: 1})], None),
        ({"datasets": stages}, "seed", 1, None),
        ({}, "datasets", stages, None),
        ({}, "model.max_seq_len", 32, {"model": shorter}),
        ({"model": shorter}, "model.max_seq_len", 128, {"model": MODEL}),
        ({"model": shorter, "seq_len": 32}, "model.max_seq_len", 128, {"model": MODEL}),
        ({}, "model", shorter, None),
        ({"seq_len": 16}, "seq_len", None, None),
        ({}, "optimizer", None, None),
        ({}, "resources", ResourceConfig.with_gpu("L40S"), None),
    ]
    for given, field, value, argument in rows:
        base = {"datasets": {cache: 1}, "validation": cache} | given
        (point,) = sweep("sweeps/a", checkpoint(**base), {field: [value]}).inputs
        call = checkpoint(**base | (argument or {field: value}))
        assert (point.config, point.resources) == (call.config, call.resources), (given, field)


def test_a_logarithmic_grid(cache):
    points = sweep("sweeps/a", checkpoint({cache: 1}), {"optimizer.learning_rate": np.logspace(-4, -2, 3)}).inputs
    assert [point.recipe.optimizer.learning_rate for point in points] == pytest.approx([1e-4, 1e-3, 1e-2])


def test_points_that_would_be_scored_on_different_text_are_refused_before_any_trains(project, small_tokenizer):
    project.write("a.jsonl", jsonl(sentences(100)))
    project.write("b.jsonl", jsonl(sentences(20, seed=1)))
    cache = tokenized("tokenized/a", "a.jsonl", small_tokenizer, VERSION, validation="b.jsonl")

    def table(grid, **settings):
        return sweep("sweeps/a", checkpoint({cache: 1}, **{"seq_len": 32, "max_eval_batches": 1} | settings), grid)

    run = project.try_build(table({"batch_size": [2, 8]}))
    assert (run.built, list(run.failed)) == (["tokenized/a"], ["sweeps/a"])
    assert "max_eval_batches counts batches" in run.failed["sweeps/a"]
    for grid in [{"seq_len": [16, 32]}, {"max_eval_batches": [1, None]}]:
        assert "different validation text" in project.plan(table(grid))["sweeps/a"].reason
    for same in [table({"batch_size": [2, 8]}, max_eval_batches=1000), table({"seed": [1, 2]})]:
        assert project.plan(same)["sweeps/a"].action == "build"
    with pytest.raises(MarinError, match="scored on different text"):
        table({"validation": [cache, tokenized("tokenized/b", "b.jsonl", small_tokenizer, VERSION)]})


def test_only_a_table_whose_points_had_different_limits_is_corrected(cache):
    def corrections(grid, limit):
        table = sweep("sweeps/a", checkpoint({cache: 1}, max_eval_batches=limit), grid)
        return table.recipe.corrections_since(1, lambda: KnownFiles([]))

    assert corrections({"batch_size": [2, 8]}, 1)
    assert corrections({"batch_size": [2, 8]}, None) == corrections({"seed": [1, 2]}, 1) == []


@pytest.mark.slow
def test_a_table_ranks_the_finished_points_and_marks_one_that_diverged(project, cache, small_tokenizer):
    code = f"""
        from marin_assets import *
        def build():
            cache = tokenized("tokenized/a", "train.jsonl", "{small_tokenizer}", "dev", validation="valid.jsonl")
            base = train_lm("runs", "dev", model=LlamaConfig(32, 16, 16, 2, 2, 1), datasets={{cache: 1}},
                            batch_size=4, num_train_steps=10)
            return sweep("compared", base, {{"optimizer.learning_rate": [1e30, 6e-4]}})
    """
    project.write("exp.py", code)
    for _ in range(2):
        lines = [line.split() for line in project.cli("run", "exp.py", status=1).splitlines()]
        assert [(line[0], line[-1]) for line in lines if line[:1] in (["0.0006"], ["1e+30"])] == [
            ("0.0006", "finished"),
            ("1e+30", "diverged"),
        ]
    project.cli("report", "exp.py")
    assert "<td>diverged</td>" in (project.root / "report.html").read_text()
    good, bad = json.loads((project.root / "store/users/tester/compared/dev/results.json").read_text())
    assert good["bits_per_byte"] == project.cli_json("show", good["checkpoint"])["summary"]["bits_per_byte"]
    assert ("bits_per_byte" in bad, bad["error"][:17]) == (False, "training diverged")


def test_points_whose_names_would_be_too_long_stay_apart(cache):
    base = checkpoint({cache: 1}, "a" * 170)
    points = [{"optimizer.learning_rate": 1e-3, "optimizer.weight_decay": decay} for decay in (0.1, 0.2)]
    names = {run.name for run in sweep("long", base, points).inputs}
    assert list(map(len, names)) == [200, 200]
