import os
import re
import shutil
import threading

import pytest

from marin_assets_tests.support.project import CHECKOUT, VERSION, wait_until
from marin_assets_tests.support.steps import fail_while, meet, write

FILES = {
    "lab/__init__.py": "",
    "lab/unused.py": "NOTE = 'imported, and not used by the step'",
    "lab/words.py": "def tidy(text):\n    return text.upper()\n",
    "data/a.txt": "one\n",
    "exp.py": """
        import os
        from pathlib import Path
        import lab.unused
        from lab.words import tidy
        from marin_assets import adopt, hf_download, step

        @step
        def clean(output, *, sources):
            texts = [Path(source, "a.txt").read_text() for source in sources]
            Path(output, "out.txt").write_text(tidy("".join(texts)))

        @step
        def noisy(output, *, source):
            Path(output, "noise.bin").write_bytes(os.urandom(8))

        def build():
            version = os.environ.get("VERSION", "2026.06.28")
            sources = [adopt("raw/local", "data", version), hf_download("raw/hub", "org/corpus", version=version)]
            return noisy(name="noisy", version=version, source=clean(name="clean", version=version, sources=sources))
    """,
}


@pytest.fixture
def experiment(project, hub):
    for name, content in FILES.items():
        project.write(name, content)
    hub.commit("org/corpus", {"a.txt": "first\n"})
    project.cli("run", "exp.py")
    return project


@pytest.mark.slow
def test_reproduce_needs_no_experiment_file_and_says_which_digests_match(experiment, hub, monkeypatch, tmp_path):
    def results(name, status):
        return {entry["name"]: entry["result"] for entry in experiment.cli_json("reproduce", name, status=status)}

    shutil.rmtree("lab")
    os.remove("exp.py")
    hub.commit("org/corpus", {"a.txt": "newer\n"})
    monkeypatch.chdir(tmp_path)
    before = sorted((experiment.root / "store").rglob("*"))
    same = dict.fromkeys(["raw/local", "raw/hub", "clean"], "identical")
    assert results("noisy", status=1) == same | {"noisy": "different"}
    assert results("clean", status=0) == same
    assert sorted((experiment.root / "store").rglob("*")) == before
    experiment.write("data/b.txt", "")
    assert "b.txt was added" in experiment.cli("reproduce", "clean", status=1)
    experiment.write("data/a.txt", "edited\n")
    assert "a.txt changed" in experiment.cli("reproduce", "clean", status=1)
    assert "not empty" in experiment.cli("reproduce", "clean", "--into", experiment.root / "store", status=1)
    shutil.rmtree(experiment.root / "store/raw/hub")
    assert "was deleted after clean was built" in experiment.cli("reproduce", "clean", status=1)


def test_diff_and_lineage(experiment, monkeypatch):
    experiment.write("lab/words.py", FILES["lab/words.py"].replace("upper", "title"))
    experiment.write("data/a.txt", "two\n")
    monkeypatch.setenv("VERSION", "dev")
    experiment.cli("run", "exp.py")
    output = experiment.cli("diff", f"clean@{VERSION}", "clean@dev")
    assert re.search(
        r"Config.*function .*Data.*source data .*Code.*-    return text.upper.*Results.*digest", output, re.S
    )
    assert experiment.cli("diff", "clean", "clean").count("the same") == 4
    shutil.rmtree(experiment.root / "store/raw/hub")
    lines = experiment.cli("lineage", f"clean@{VERSION}").splitlines()
    assert [line.split()[0] for line in lines[:5]] == [
        f"clean@{VERSION}",
        f"raw/local@{VERSION}",
        "source",
        f"raw/hub@{VERSION}",
        "source",
    ]
    assert (lines[3].endswith("(deleted since)"), lines[-1].strip()) == (True, f"noisy@{VERSION}")


def test_logs_show_failed_attempts_too(project):
    flag = project.write("flag", "")
    project.error(handle := fail_while(name="a", version=VERSION, flag="flag"))
    flag.unlink()
    project.build(handle)
    first, second = project.cli_json("logs", "a")
    assert (first["status"], "the flag is up" in first["log"], second["status"]) == ("failed", True, "succeeded")
    assert "flag" not in project.cli("logs", "a", "--attempt", 2)
    assert "no attempt 3" in project.cli("logs", "a", "--attempt", 3, status=1)


def test_gc_lists_first_and_spares_calendar_versions_builds_their_inputs_and_foreign_files(project, monkeypatch):
    def actions(*options):
        return {entry["name"]: entry["action"] for entry in project.cli_json("gc", *options)}

    with monkeypatch.context() as patch:
        patch.setenv("MARIN_USER", "colleague")
        project.build(write(name="theirs", version="dev"))
    project.build(
        write(name="dated", version=VERSION), *(write(name=name, version="dev") for name in ("old", "noted", "wanted"))
    )
    project.write("store/users/tester/noted/dev/notes.txt", "mine")
    project.write("exp.py", "import marin_assets\nbuild = lambda: marin_assets.adopt('wanted', 'x', 'dev')")
    busy = meet(name="busy", version="dev", me="started", other="go", source=write(name="input", version="dev"))
    thread = threading.Thread(target=project.build, args=[busy])
    thread.start()
    try:
        wait_until((project.root / "started").exists)
        kept = dict.fromkeys(["busy", "input", "noted", "wanted"], "keep")
        assert actions("--keep", "exp.py") == kept | {"old": "delete"}
        assert actions("--older-than", 1, "--delete") == kept | {"old": "keep"}
        assert actions("--keep", "exp.py", "--delete") == kept | {"old": "deleted"}
    finally:
        project.write("go", "")
        thread.join()
    records = {path.parent.parent.name for path in (project.root / "store").rglob("artifact.json")}
    assert records == {"theirs", "dated", *kept}


def test_a_report_is_self_contained_shows_failures_and_keeps_text_as_text(project):
    attack = "<script>alert(1)</script>"
    code = f"""
        import sys
        sys.path.append({str(CHECKOUT)!r})
        from marin_assets_tests.support.steps import execute, shout, write
        def build():
            loud = shout(name="loud", version="dev", source=write(name="a", version="dev", text={attack!r}))
            return [loud, execute(name="broken", version="dev", code="raise ValueError({attack!r})")]
    """
    project.write("exp.py", code)
    project.cli("run", "exp.py", status=1)
    project.cli("report", "exp.py", "-o", "out/page.html")
    page = (project.root / "out/page.html").read_text()
    assert "2 of 3 artifacts were up to date" in page
    assert "ValueError: &lt;script&gt;alert(1)" in page
    assert "&lt;SCRIPT&gt;" in page
    assert not re.search(r"<script|src=|href=\"[^#]", page, re.I)
