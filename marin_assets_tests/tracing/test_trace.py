"""`marin-assets trace`, on runs that were really trained."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from marin_assets import (
    AdamConfig,
    CustomObjective,
    LlamaConfig,
    branch,
    deduplicate,
    filter_documents,
    tokenized,
    train_lm,
)
from marin_assets.cli.trace import trace
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.steps.training.arguments import vary
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.support.text import jsonl, sentences

RELEASES = Path(__file__).parents[1] / "releases"
MODEL = LlamaConfig(max_seq_len=32, hidden_dim=8, intermediate_dim=8, num_heads=2, num_kv_heads=1, num_layers=1)
PLANTED = "\x1b[2JThe cat sees zq xj vk 7731 qzx wvk jxq and the moon, and then the garden gate. Zq xj!"


def is_kept(document):
    return "farmer" not in document["text"]


def blows_up(model, batch, *, token):
    return -model.log_probs(batch) / (batch.targets != token)


def invoke(*arguments):
    """In this process, so without losses, which need JAX to themselves."""
    result = CliRunner().invoke(trace, [*map(str, arguments), "--no-loss"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def traced(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_planted_document_is_traced_both_ways(project, small_tokenizer):
    texts = sentences(30)
    texts = [*texts[:12], *texts[:5], PLANTED, *texts[12:], PLANTED]
    project.write("web/a.jsonl.gz", gzip.compress(jsonl(texts).encode()))
    project.write("books.txt", "\n".join(books := sentences(12, seed=1)))
    distinct = deduplicate("distinct", filter_documents("kept", "./web", is_kept, "dev"), "dev", method="exact")
    web = tokenized("web", distinct, small_tokenizer, "dev")
    datasets = {web: 2, tokenized("books", "books.txt", small_tokenizer, "dev"): 1}
    settings = {"optimizer": AdamConfig(learning_rate=0.03), "ema_decay": 0.9, "keep_checkpoint_every": 3}
    project.build(
        run := train_lm("run", "dev", model=MODEL, datasets=datasets, batch_size=3, num_train_steps=36, **settings)
    )

    batches = run.recipe.open_data(lambda cache: str(project.path(cache))).batches
    tokenizer, steps = (
        Tokenizer.from_folder(str(small_tokenizer)),
        {step: traced("run", "--step", step) for step in range(1, 37)},
    )
    for step, documents in steps.items():
        batch = batches(step - 1, range(3))
        rows = [
            tokenizer.decode([ids[0], *targets], with_special=True)
            for ids, targets in zip(batch["inputs"], batch["targets"], strict=True)
        ]
        parts = [part for row in rows for part in row.split("<|endoftext|>") if part]
        assert sorted(part for each in documents for part in each["seen"] if part) == sorted(parts)
        assert sum(each["tokens"] for each in documents) == batch["weights"].sum()
        for each in documents:
            lines = {f"{project.root}/web/a.jsonl.gz": texts, f"{project.root}/books.txt": books}[each["source"]]
            assert (each["step"], each["text"], each["note"]) == (step, lines[each["row"] - 1], None)

    sightings = traced("run", "--text", PLANTED)
    assert [each["step"] for each in sightings] == [n for n in steps if PLANTED in [each["text"] for each in steps[n]]]
    assert {(each["row"], each["whole"], len(each["via"])) for each in sightings} == {(18, False, 2)}
    assert [each["step"] for each in traced("run", "--text", "77")] == [
        each["step"] for each in sightings if any("7" in part for part in each["seen"])
    ]
    assert 1 < len(traced("run", "--text", "77")) < len(sightings)
    table = invoke("run", "--text", PLANTED).stdout
    assert "web/a.jsonl.gz  18" in table
    assert "\x1b" not in table
    assert invoke("run", "--text", "The old farmer counts the moon!").stdout.startswith("None of the 36 steps")

    before, step = (
        listing(project.root / "store"),
        next(each["step"] for each in reversed(sightings) if each["step"] % 3 != 1),
    )
    documents = project.cli_json("trace", "run", "--step", step)
    assert documents[0]["text"] == PLANTED
    mean = sum(each["loss"] * each["tokens"] for each in documents) / 96
    assert mean == pytest.approx(read_metrics(str(project.path(run)))[step - 1]["loss"], abs=1e-5)
    assert listing(project.root / "store") == before

    with pytest.raises(MarinError, match="there is no step 37: run@dev has 36 steps"):
        traced("run", "--step", 37)
    with pytest.raises(MarinError, match="web@dev is not a training run"):
        traced("web", "--step", 1)
    project.write("web/a.jsonl.gz", gzip.compress(jsonl(texts[::-1]).encode()))
    project.build(web)
    with pytest.raises(MarinError, match="web@dev was rebuilt with other content after run@dev was built from it"):
        traced("run", "--step", 1)


@pytest.mark.slow
def test_a_run_that_diverged_and_its_branch_are_traced(project, small_tokenizer):
    project.write("a.txt", "\n".join(texts := [*sentences(60), "The cat ~ sees"]))
    tokens, (token,) = (
        tokenized("tokens", "a.txt", small_tokenizer, "dev"),
        Tokenizer.from_folder(str(small_tokenizer)).encode("~"),
    )
    settings = {"model": MODEL, "batch_size": 2, "num_train_steps": 14, "checkpoint_every": 2}
    run = train_lm(
        "run", "dev", datasets={tokens: 1}, objective=CustomObjective(blows_up, {"token": token}), **settings
    )
    step = int(project.error(run).partition("at step ")[2].partition(".")[0])
    assert step > 2
    assert [(each["step"], each["row"]) for each in traced("run", "--text", "~")] == [(step, 61)]
    with pytest.raises(MarinError, match=f"is unfinished, and has taken {step} steps"):
        traced("run", "--step", step + 1)
    assert "and runs the run's own code" in (output := project.cli("trace", "run", "--step", step))
    assert "where it diverged" in output
    assert "Running the code of run@dev" in (output := project.cli("trace", "run", "--step", step, "--loss"))
    assert "loss   tokens" in output

    project.build(branch("past", run, step - 1, "dev", skip_steps=[step], num_train_steps=step + 1, objective=None))
    assert traced("past", "--text", "~") == []
    assert traced("past", "--step", 2) == traced("run", "--step", 2)
    for number in (2, step + 1):
        documents = project.cli_json("trace", "past", "--step", number, "--loss")
        assert all(each["loss"] > 0 and texts[each["row"] - 1] == each["text"] for each in documents)

    shutil.rmtree(project.path(tokens))
    with pytest.raises(MarinError, match="tokens@dev was deleted after run@dev began"):
        traced("run", "--step", 1)
    project.build(tokens)
    assert "built again since, with the same content: tokens@dev" in invoke("run", "--step", 1).stderr
    project.write("a.txt", "\n".join(texts[::-1]))
    project.build(tokens)
    with pytest.raises(MarinError, match="tokens@dev was rebuilt after run@dev began"):
        traced("run", "--step", 1)


def test_a_run_of_the_first_release_is_traced_to_its_rows(project):
    shutil.copytree(RELEASES / "0.1", project.root, dirs_exist_ok=True)
    documents = traced("model", "--step", 30)
    assert len(documents) > 4
    for each in documents:
        assert each["source"] == f"{project.root}/store/raw/2026.12.25/sums.jsonl"
        assert (
            json.loads(Path(each["source"]).read_text().splitlines()[each["row"] - 1])["text"].upper() == each["text"]
        )
    assert "None of the 30 steps" in invoke("model", "--text", "8 AND").stdout
    assert 30 in [each["step"] for each in traced("model", "--text", documents[1]["text"])]


def test_chats_pairs_and_prompts_are_traced(project):
    shutil.copytree(RELEASES / "0.2-post-training", project.root, dirs_exist_ok=True)
    for run, last, file in (
        ("base", 20, "chats"),
        ("whole", 300, "pairs"),
        ("stopped", 5, "pairs"),
        ("taught", 2, "chats"),
    ):
        documents = traced(run, "--step", last)
        for each in documents:
            assert Path(each["source"]).name == f"{file}.jsonl"
            assert f"{each['row'] - 1}+1" in each["text"]
        question = f"{documents[0]['row'] - 1}+1"
        steps = [each["step"] for each in traced(run, "--text", question) if each["step"] <= 20]
        taken = (each for step in range(1, min(last, 20) + 1) for each in traced(run, "--step", step))
        assert [step for step in steps if step <= last] == [each["step"] for each in taken if question in each["text"]]
    chosen, rejected = traced("whole", "--step", 1)[:2]
    assert (chosen["side"], chosen["text"]) == ("chosen", f"u:{chosen['row'] - 1}+1<end>a:{chosen['row']}<end>")
    assert (rejected["side"], rejected["row"], rejected["tokens"]) == ("rejected", chosen["row"], 2)
    prompts = traced("taught", "--step", 1)
    reward = read_metrics("store/taught/2026.12.29")[0]["reward"]
    assert sum(each["reward"] for each in prompts) / 2 == pytest.approx(reward)


@pytest.mark.slow
def test_the_losses_of_pairs_are_the_log_probabilities_that_the_run_logged(project):
    shutil.copytree(RELEASES / "0.2-post-training", project.root, dirs_exist_ok=True)
    documents, logged = project.cli_json("trace", "whole", "--step", 4), read_metrics("store/whole/2026.12.29")[3]
    for side in ("chosen", "rejected"):
        total = sum(each["loss"] * each["tokens"] for each in documents if each["side"] == side)
        assert -total / 2 == pytest.approx(logged[f"log_prob_{side}"], rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give either --step or --text"),
        (["--step", "0"], "0 is not in the range"),
        (["--text", " "], "more than spaces"),
        (["--text", "a", "--loss"], "--loss goes with --step"),
    ],
)
def test_options_that_make_no_sense_are_refused(arguments, message):
    assert message in CliRunner().invoke(trace, ["run", *arguments]).stderr


def test_a_branch_and_a_trace_see_the_batches_of_a_swept_run_that_shuffles_blocks(project, small_tokenizer):
    cache = tokenized("web", project.write("web.jsonl", jsonl(sentences(90))), small_tokenizer, "dev")
    plain = train_lm("run", "dev", model=MODEL, datasets={cache: 1}, batch_size=3, num_train_steps=8)
    run = vary(plain, "run", {"shuffle_block": 40, "keep_checkpoint_every": 3}, "a sweep")
    project.build(resumed := branch("resumed", run, 4, "dev"))
    assert project.folder(resumed).record().digest == project.folder(run).record().digest
    assert project.folder(resumed).record().summary["steps_replayed"] == 1

    def texts_of_step_7(handle):
        batch = handle.recipe.open_data(lambda cache: str(project.path(cache))).batches(6, range(3))
        rows = ([ids[0], *targets] for ids, targets in zip(batch["inputs"], batch["targets"], strict=True))
        texts = (Tokenizer.from_folder(str(small_tokenizer)).decode(row, with_special=True) for row in rows)
        return sorted(part for text in texts for part in text.split("<|endoftext|>") if part)

    documents = traced("resumed", "--step", 7)
    seen = sorted(part for each in documents for part in each["seen"] if part)
    assert seen == texts_of_step_7(run) != texts_of_step_7(plain)
    assert 7 in [each["step"] for each in traced("run", "--text", max(seen, key=len))]
