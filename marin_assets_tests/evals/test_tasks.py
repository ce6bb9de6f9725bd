"""`evaluate`, against the harness's own `hf` back end."""

import io
import shutil
import textwrap

import pytest

from marin_assets import MarinError, evaluate
from marin_assets.data.items import read_items
from marin_assets.inference.harness.definitions import define
from marin_assets_tests.evals.conftest import CHOICES, CLOZE, lines, read_rows, results, save_model
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences

BASE = """
    dataset_path: json
    dataset_kwargs: {data_files: {test: tasks/texts.jsonl}}
    test_split: test
"""
WRITING = """
    include: base_yaml
    task: writing
    output_type: generate_until
    doc_to_text: !function prompts.prompt
    doc_to_target: text
    generation_kwargs: {until: ["e"], max_gen_toks: 9, do_sample: false}
    metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
ROLLING = """
    include: base_yaml
    task: rolling
    output_type: loglikelihood_rolling
    doc_to_text: ""
    doc_to_target: text
    metric_list: [{metric: bits_per_byte}]
"""


@pytest.fixture
def tasks(project):
    files = {"base_yaml": BASE, "writing.yaml": WRITING, "rolling.yaml": ROLLING, "choices.jsonl": lines(CHOICES)}
    files |= {"cloze.jsonl": lines(CLOZE), "texts.jsonl": jsonl([*sentences(4), " ".join(sentences(12))])}
    files["prompts.py"] = "def prompt(item):\n    return item['text']"
    for name, content in files.items():
        project.write(f"tasks/{name}", content)
    return [f"tasks/{name}" for name in ("choices.jsonl", "cloze.jsonl", "rolling.yaml", "writing.yaml")]


def their_answers(model, kind, requests):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    backend = HFLM(pretrained=str(model), device="cpu", dtype="float32")
    return getattr(backend, kind)([Instance(kind, {}, tuple(arguments), 0) for arguments in requests])


def assert_like_the_hf_back_end(model, folder, kinds):
    for task, kind in kinds.items():
        items = read_rows(folder / "items" / f"{task}.jsonl")
        ours = [response for item in items for response in item["responses"]]
        theirs = their_answers(model, kind, [request for item in items for request in item["requests"]])
        if kind == "loglikelihood":
            assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
            ours, theirs = ([answer[0] for answer in answers] for answers in (ours, theirs))
        assert ours == (theirs if kind == "generate_until" else pytest.approx(theirs, abs=1e-3))


def test_all_three_kinds_of_request_match_the_hf_back_end(project, model, tasks):
    project.build(handle := evaluate("evals/a", model, tasks, VERSION))
    kinds = {"rolling": "loglikelihood_rolling", "writing": "generate_until"}
    assert_like_the_hf_back_end(
        model, project.path(handle), kinds | dict.fromkeys(["choices", "cloze"], "loglikelihood")
    )
    found, items = results(project, handle), read_rows(project.path(handle) / "items/choices.jsonl")
    assert [item["requests"] for item in items] == [[[i["query"], f" {c}"] for c in i["choices"]] for i in CHOICES]
    accuracy = sum(item["acc"] for item in items) / 3
    assert found["choices"]["acc"] == pytest.approx(accuracy)
    assert found["choices"]["acc_stderr"] == pytest.approx((accuracy * (1 - accuracy) / 2) ** 0.5)
    assert found["cloze"]["perplexity_stderr"] > 0
    assert [found[name]["items"] for name in sorted(found)] == [3, 2, 5, 5]
    assert [item["requests"][0][1] for item in read_rows(project.path(handle) / "items/cloze.jsonl")] == [
        " moon",
        " dog",
    ]

    project.write("tasks/notes.txt", "not part of any task")
    assert project.plan(handle)["evals/a"].action == "cached"
    for name in ("base_yaml", "prompts.py", "texts.jsonl", "cloze.jsonl"):
        path = project.root / "tasks" / name
        path.write_text((before := path.read_text()) + "\n")
        assert f"{name} changed" in project.plan(handle)["evals/a"].reason
        path.write_text(before)


@pytest.mark.slow
def test_two_checkpoints_and_then_a_changed_prompt_give_three_results(project, model, small_tokenizer):
    other, scores = save_model(project.root / "other", small_tokenizer, seed=1), []
    for folder, query in [(model, "The cat"), (other, "The cat"), (other, "My sister")]:
        project.write("task.jsonl", lines([{"context": query, "continuation": "sees"}, *CLOZE]))
        handle = evaluate("evals/a", folder, "task.jsonl", "dev", num_fewshot=1, limit=1)
        assert project.build(handle).built == ["evals/a"]
        (item,) = read_rows(project.path(handle) / "items/task.jsonl")
        assert item["requests"][0][0] in (f"The cat sees the moon\n\n{query}", f"A small dog\n\n{query}")
        scores.append(results(project, handle)["task"]["perplexity"])
    assert len(set(scores)) == 3


@pytest.mark.slow
def test_a_named_task_reads_the_commit_that_its_record_names(project, model, hub):
    import pyarrow.parquet

    def publish(goal):
        content = io.BytesIO()
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([{"goal": goal, "sol1": "a", "sol2": "b", "label": 0}] * 2), content
        )
        return hub.commit("baber/piqa", {f"{split}.parquet": content.getvalue() for split in ("train", "validation")})

    def question(handle):
        project.build(handle)
        return read_rows(project.path(handle) / "items/piqa.jsonl")[0]["requests"][0][0]

    publish("first")
    dated, dev = (evaluate("evals/a", model, ["piqa"], version) for version in (VERSION, "dev"))
    assert question(dated) == "Question: first\nAnswer:"
    publish("second")
    assert project.build(dated).built == []
    project.cli("verify", f"evals/a@{VERSION}")
    assert "identical" in project.cli("reproduce", f"evals/a@{VERSION}")
    assert question(dev) == "Question: second\nAnswer:"


@pytest.mark.slow
def test_a_users_group_runs_the_files_that_were_observed(project, model, tasks):
    project.write("tasks/group.yaml", "group: mine\ntask: [rolling, writing]")
    project.write("tasks/archive/writing.yaml", "task: writing\ndataset_path: json")
    project.write("spaced.jsonl", lines([{"query": "Answer: ", "choices": [" yes", "no"], "gold": 0}]))
    project.build(handle := evaluate("evals/a", model, ["tasks/group.yaml", "spaced.jsonl"], VERSION, limit=2))
    assert [results(project, handle)[name]["items"] for name in ("rolling", "writing")] == [2, 2]
    assert read_rows(project.path(handle) / "items/spaced.jsonl")[0]["requests"] == [
        ["Answer:", " yes"],
        ["Answer:", " no"],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task: a\ndataset_path: json\ndataset_kwargs: {data_dir: tasks}", "must name its data in data_files"),
        ("task: a\ndataset_kwargs: [a]", "must be a section"),
        ("include: task.yaml", "includes itself"),
        ("group: a\ntask: [elsewhere]", "files beside it"),
    ],
)
def test_a_task_file_that_cannot_be_tracked_is_refused(project, model, content, message):
    project.write("task.yaml", content)
    assert message in project.plan(evaluate("a", model, "task.yaml", VERSION))["a"].reason


def test_groups_and_tags_are_found_as_the_harness_finds_them():
    assert len(define("mmlu").tasks) == 57
    assert sorted(task["task"] for task in define("ai2_arc").tasks) == ["arc_challenge", "arc_easy"]
    assert "utils.py" in {path.name for path in define("hellaswag").files}


def test_what_cannot_work_is_refused_before_the_weights_are_read(project, model, tasks):
    shutil.copytree(model, "broken")
    project.write("broken/model.safetensors", "no weights")
    project.write("empty.jsonl", "\n")
    project.write(
        "tasks/typo.yaml", textwrap.dedent(ROLLING).replace("doc_to_target: text", "doc_to_target: '{{txet}}'")
    )
    for task, message in [
        ("piqaa", "no task piqaa. Did you mean piqa?"),
        ("humaneval", "executes"),
        ("a.yaml", "no task file"),
    ]:
        assert message in project.plan(evaluate("a", "./broken", task, VERSION))["a"].reason
    assert "empty.jsonl has no items" in project.error(evaluate("a", "./broken", "empty.jsonl", VERSION))
    assert "'txet' is undefined" in project.error(evaluate("a", "./broken", "tasks/typo.yaml", VERSION))
    assert "num_fewshot=5" in project.error(evaluate("a", "./broken", tasks[1], VERSION, num_fewshot=5))
    assert "asks for 9 new tokens" in project.error(evaluate("a", "./broken", tasks[3], VERSION, seq_len=8))
    for bad in ([], ["a/b.jsonl", "c/b.jsonl"], [3]):
        with pytest.raises(MarinError, match="tasks"):
            evaluate("a", "./broken", bad, VERSION)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"gold": 3}, "from 0 to 2, not 3"),
        ({"gold": True}, "not True"),
        ({"choices": ["a"]}, "two or more"),
        ({"choices": ["a", " "]}, "empty text"),
        ({"query": None}, "'query' is null"),
    ],
)
def test_a_bad_item_is_named_by_its_line(project, item, message):
    with pytest.raises(MarinError, match=f"line 2: .*{message}"):
        read_items(str(project.write("a.jsonl", lines([CHOICES[0], CHOICES[0] | item]))))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_smollm2_matches_the_hf_back_end_on_public_tasks(project, public_data):
    names, model = ["piqa", "arc_easy", "lambada_openai"], "HuggingFaceTB/SmolLM2-135M"
    handle = evaluate(
        "evals/smol", model, [public_data / "evals" / f"{name}.jsonl" for name in names], VERSION, limit=12
    )
    project.build(handle)
    assert_like_the_hf_back_end(model, project.path(handle), dict.fromkeys(names, "loglikelihood"))
