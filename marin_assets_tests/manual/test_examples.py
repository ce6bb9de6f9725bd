"""Every Python example of the manual is planned and built, against a loopback Hub with small stand-ins."""

import re

import pytest

from marin_assets import ArtifactStep
from marin_assets.artifacts.graph.handle import as_handles, lineage
from marin_assets.artifacts.user_code.modules import import_file
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.evals.conftest import CHOICES, lines, save_model
from marin_assets_tests.support.chats import TEMPLATE, TOKENS, turns
from marin_assets_tests.support.datasets import commit_tiny_stories, parquet
from marin_assets_tests.support.endpoint import LoopbackEndpoint
from marin_assets_tests.support.levanter import write_levanter_cache
from marin_assets_tests.support.project import CHECKOUT
from marin_assets_tests.support.text import jsonl, sentences

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]

DOCS = CHECKOUT / "docs"
# A page is named by its path in docs/ without the suffix, such as "install" or "tutorials/pretrain".
PATHS = {"README": CHECKOUT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}
PAGES = {page: path.read_text() for page, path in PATHS.items()}
# The examples of the generated pages are the docstrings' own, which `test_docstrings.py` runs.
WRITTEN = [page for page in PAGES if not page.startswith("reference/")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture
def surroundings(project, hub, small_tokenizer, tmp_path, monkeypatch):
    """The files and repositories that the examples name."""
    texts, tokenizer = sentences(400), Tokenizer.from_folder(str(small_tokenizer))
    project.write("notes.txt", "\n".join(texts))
    for name in ("held-out.jsonl", "inbox/a.jsonl", "pool.jsonl"):
        project.write(name, jsonl(sentences(300, seed=name)))
    project.write("mine.jsonl", lines({**CHOICES[0], "query": " ".join(texts[100 + n :][:2])[:50]} for n in range(8)))
    project.write("chats.jsonl", lines({"messages": turns(text[:20], text[20:40])} for text in texts[:40]))
    project.write("pairs.jsonl", lines({"instruction": text[:20], "chosen": "Yes", "rejected": "No"} for text in texts))
    project.write("chat.jinja", TEMPLATE)
    project.write("sums.jsonl", lines({"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(20)))
    project.write("prompts.jsonl", jsonl(["The cat"], "prompt"))
    for number, text in enumerate(texts[:40]):
        project.write(f"crawl/{number}.html", f"<title>{number}</title><main><p>{text}</p></main>")
    documents = [[*tokenizer.encode(text), tokenizer.eos_id] for text in texts]
    write_levanter_cache(project.root / "marin-store/tokenized/corpus/2026.06.28/train", {"": documents}, 1 << 16)
    commit_tiny_stories(hub, count=300)
    for repository in ("openai-community/gpt2", "meta-llama/Meta-Llama-3.1-8B"):
        hub.commit_folder(repository, small_tokenizer, "model")
    hub.commit_folder("HuggingFaceTB/SmolLM2-135M", save_model(tmp_path / "smol", small_tokenizer, window=256), "model")
    tokenizer.extended(TOKENS, TEMPLATE).save(str(tmp_path / "chat-tokenizer"))
    chat_model = save_model(tmp_path / "chat-model", tmp_path / "chat-tokenizer", window=256)
    hub.commit_folder("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model, "model")
    items = parquet([{"goal": text[:20], "sol1": "the moon", "sol2": "a boat", "label": 0} for text in texts[:8]])
    hub.commit("baber/piqa", {"train.parquet": items, "validation.parquet": items})
    with LoopbackEndpoint(lambda question: f"Score: {question.count('cat')}") as endpoint:
        monkeypatch.setenv("DATASHOP_ENDPOINT", endpoint.url)
        yield


def add_speech(project, hub, folder):
    from marin_assets_tests.speech.clips import save_small_mimi, saved, speak

    texts = sentences(10)
    for number, text in enumerate(texts):
        project.write(f"clips/{number}.flac", saved(speak(text)))
    project.write("clips/metadata.csv", "audio,text\n" + "".join(f"{n}.flac,{text}\n" for n, text in enumerate(texts)))
    hub.commit_folder("kyutai/mimi", save_small_mimi(folder), "model")


def is_too_large(handle):
    return any(
        each.resources.platform != "cpu" or (getattr(each.recipe, "num_train_steps", 0) or 0) > 200
        for each in lineage([handle])
    )


# The tutorials have `test_tutorials.py`, and `orchestration/test_project.py` runs the page on Dagster as it is written.
@pytest.mark.parametrize(
    "page", [p for p in WRITTEN if blocks(p, "python") and p != "dagster" and not p.startswith("tutorials/")]
)
def test_the_examples_of(project, surroundings, hub, tmp_path, page):
    if page == "templates":
        add_speech(project, hub, tmp_path / "mimi")
    given = blocks("api", "python")[0] + ("" if page == "api" else "_given = [stories, notes, checkpoint]\n")
    keep_build = "_built += [globals().pop('build')()] if 'build' in globals() else []\n"
    code = f"_given, _built = [], []\n{given}" + "".join(block + keep_build for block in blocks(page, "python"))
    path = project.write(f"page_{re.sub('[-/]', '_', page)}.py", code)
    if "StepRunner().run([notes" in code:
        project.command("python", path)
    names = vars(import_file(str(path)))
    handles = [value for value in names.values() if isinstance(value, ArtifactStep) and value not in names["_given"]]
    handles += [handle for built in names["_built"] for handle in as_handles(built, "build()")]
    plan = project.plan(*handles)
    assert {decision.action for decision in plan.values()} <= {"build", "cached"}
    run = project.build(*(handle for handle in lineage(handles) if not is_too_large(handle)))
    assert run.built or list(project.store.folders())
