"""Which edits to a project change a step's fingerprint, and that the worker runs the code that was hashed."""

import ast
import gzip
import os
import shutil
import sys

import pytest

from marin_assets import storage
from marin_assets.artifacts.user_code import syntax

FILES = {
    "exp.py": '''
        import os
        from pathlib import Path

        import helpers
        import package.tools as tools
        from marin_assets import StepRunner, step
        from starred import *

        HERE = Path(__file__).parent
        COPIES = int(os.environ.get("COPIES", "1"))
        TABLE = {"a": 1}
        TABLE["b"] = 2
        text = "a global that only shares its name with a local"

        def unused():
            return "unused"

        @step
        def make(output, *, ending="!"):
            """Says hello."""
            from lazy import suffix

            text = helpers.greet("world") * COPIES + ending  # a comment
            parts = [text, tools.Tool().run(), suffix(), from_star(), str(sum(TABLE.values())), HERE.name[:0]]
            Path(output, "out.txt").write_text(" ".join(parts))

        def build():
            return make(name="made", version="dev")

        if __name__ == "__main__":
            print(build().fingerprint)
    ''',
    "helpers.py": """
        GREETING = "hello"

        def greet(name):
            return f"{GREETING} {_tidy(name)}"

        def _tidy(name):
            return name.strip()

        def bystander():
            return "bystander"
    """,
    "package/__init__.py": "",
    "package/base.py": "class Base:\n    def run(self):\n        return 'base'\n",
    "package/tools.py": "from .base import Base\n\nclass Tool(Base):\n    pass\n",
    "lazy.py": "import sys\n\ndef suffix():\n    return 'lazy'\n",
    "starred.py": "def from_star():\n    return 'star'\n",
}


@pytest.fixture
def experiment(project):
    for name, content in FILES.items():
        project.write(name, content)
    return project


def fingerprint(project, script="exp.py"):
    return project.command(sys.executable, "-B", script).strip()


def edit(project, name, old, new):
    path = project.root / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("exp.py", '" ".join', '"-".join'),
        ("exp.py", 'ending="!"', 'ending="?"'),
        ("exp.py", '["b"] = 2', '["b"] = 3'),
        ("helpers.py", "name.strip()", "name.upper()"),
        ("helpers.py", '"hello"', '"howdy"'),
        ("package/base.py", "'base'", "'root'"),
        ("lazy.py", "'lazy'", "'late'"),
        ("starred.py", "'star'", "'moon'"),
    ],
)
def test_an_edit_to_what_the_step_uses_is_noticed(experiment, name, old, new):
    before = fingerprint(experiment)
    edit(experiment, name, old, new)
    assert fingerprint(experiment) != before


TRICKY = {
    "global statement": "def setup():\n    global N\n    N = 1\nsetup()\ndef use(): return N",
    "registered lambda": "R = {}\ndef add(k, f): R[k] = f\nadd('a', lambda: 1)\ndef use(): return R",
    "registered and cached": "import functools\nR = []\ndef add(f): R.append(f)\n"
    "@add\n@functools.cache\ndef g(): return 1\ndef use(): return R",
    "changed by a call": "import array\nW = array.array('i')\ndef put(w, n): w.append(n)\n"
    "put(W, 1)\ndef use(): return W",
    "seed": "import random\nrandom.seed(1)\ndef use(): return random.random()",
    "another module's registry": "import other\nother.R['a'] = lambda: 1\nfrom other import use",
    "another module's class": "import other\nother.C.n = 1\nfrom other import use",
    "default": "import os\ndef use(n=os.environ['N']): return n",
    "class attribute": "import os\nclass use: n = os.environ['N']",
    "partial": "import functools, os\nuse = functools.partial(print, os.environ['N'])",
    "closure": "import os\ndef make(n): return lambda: n\nuse = make(os.environ['N'])",
}
STEP = """
    from marin_assets import step
    {top}
    @step
    def make(output):
        {inside}
        tricky.use()
    print(make(name="a", version="dev").fingerprint)
"""
OPTIONAL_IMPORT = "try: import tricky\n        except ImportError: tricky = None"


@pytest.mark.parametrize(
    ("case", "is_lazy"), [*((case, False) for case in TRICKY), *((case, True) for case in list(TRICKY)[:5])]
)
def test_roundabout_ways_to_change_a_step_are_noticed(project, monkeypatch, case, is_lazy):
    project.write("other.py", "R = {}\nclass C: pass\ndef use(): return R, C")
    project.write(
        "exp.py", STEP.format(top="" if is_lazy else "import tricky", inside=OPTIONAL_IMPORT if is_lazy else "")
    )
    fingerprints = []
    for number in "112":
        monkeypatch.setenv("N", number)
        project.write("tricky.py", TRICKY[case].replace("1", number))
        fingerprints.append(fingerprint(project))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_ordinary_code_that_a_worker_must_accept(project):
    project.write("pkg/__init__.py", "from .steps import clean")
    project.write("pkg/helpers.py", "_MEMO = {}\ndef square(n):\n    _MEMO[n] = n * n\n    return _MEMO[n]")
    steps = """
        import dataclasses, gzip, multiprocessing
        from marin_assets import step
        from .helpers import square

        LEFT_OPEN = []

        @dataclasses.dataclass
        class Options:
            percent: float
            extra: int = dataclasses.field(init=False, default=0)

            def __post_init__(self):
                self.percent /= 100

        @step
        def clean(output, *, options):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                squares = pool.map(square, [3])
            LEFT_OPEN.append(gzip.open(output + "/out.gz", "wt"))
            print(options.percent, options.extra, *squares, file=LEFT_OPEN[0])
    """
    project.write("pkg/steps.py", steps)
    script = """
        import pkg
        def build():
            options = pkg.steps.Options(50)
            options.extra = pkg.helpers.square(2)
            return pkg.clean(name="a", version="dev", options=options)
    """
    project.write("exp.py", script)
    project.cli("run", "exp.py")
    assert gzip.decompress((project.root / "store/users/tester/a/dev/out.gz").read_bytes()) == b"0.5 4 9\n"


def test_a_child_that_is_terminated_as_soon_as_it_is_forked_ends(project):
    script = """
        import os, signal, time
        from marin_assets import step

        @step
        def forks(output):
            for _ in range(30):
                if not (child := os.fork()):
                    time.sleep(5)
                    os._exit(0)
                os.kill(child, signal.SIGTERM)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
            open(output + "/done", "w").close()

        def build():
            return forks(name="a", version="dev")
    """
    project.write("exp.py", script)
    assert "Exception ignored" not in project.cli("run", "exp.py")


def test_a_request_to_stop_that_arrives_in_a_finalizer_still_stops_the_step(project):
    script = """
        import signal, time
        from marin_assets import step

        class Finalized:
            def __del__(self):
                signal.raise_signal(signal.SIGTERM)

        @step
        def slow(output):
            try:
                Finalized()
                time.sleep(30)
            except BaseException as stop:
                raise ValueError(f"stopped by {type(stop).__name__}")

        def build():
            return slow(name="a", version="dev")
    """
    project.write("exp.py", script)
    assert "stopped by Interrupted" in project.cli("run", "exp.py", status=1)


def test_a_global_that_is_set_after_import_is_named(experiment):
    edit(experiment, "exp.py", "print(build().fingerprint)", "COPIES = 5; StepRunner().run([build()])")
    assert "the global COPIES has another value" in experiment.command(sys.executable, "exp.py", status=1)


def test_a_constant_from_the_environment_is_noticed(experiment, monkeypatch):
    before = fingerprint(experiment)
    monkeypatch.setenv("COPIES", "2")
    assert fingerprint(experiment) != before


def test_comments_layout_unused_code_and_location_do_not_count(experiment, tmp_path):
    before = fingerprint(experiment)
    edit(experiment, "exp.py", "# a comment", "# another\n\n")
    edit(experiment, "exp.py", "Says hello.", "Greets.")
    edit(experiment, "exp.py", 'greet("world")', "greet(\n'world',\n)")
    edit(experiment, "exp.py", '"unused"', '"still unused"')
    edit(experiment, "exp.py", "only shares", "merely shares")
    edit(experiment, "helpers.py", '"bystander"', '"onlooker"')
    assert fingerprint(experiment) == before
    copy = shutil.copytree(experiment.root, tmp_path / "elsewhere")
    assert fingerprint(experiment, (copy / "exp.py").rename(copy / "my-renamed script.py")) == before


def test_a_script_a_file_and_a_module_are_the_same_recipe(experiment):
    expected = fingerprint(experiment)
    assert [experiment.cli_json("plan", name)[0]["fingerprint"] for name in ("exp.py", "exp")] == [expected] * 2


def test_the_worker_runs_an_edit_that_cached_bytecode_would_hide(experiment, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    experiment.command(sys.executable, "exp.py")
    helpers = experiment.root / "helpers.py"
    times = helpers.stat()
    edit(experiment, "helpers.py", "name.strip()", "name.upper()")
    os.utime(helpers, ns=(times.st_atime_ns, times.st_mtime_ns))
    edit(experiment, "exp.py", "print(build().fingerprint)", "print(*StepRunner().run([build()]))")
    experiment.command(sys.executable, "exp.py")
    assert (experiment.root / "store/users/tester/made/dev/out.txt").read_text() == "hello WORLD! base lazy star 3 "


def test_the_worker_refuses_code_that_changed_after_it_was_hashed(experiment):
    script = """handle = build(); handle.fingerprint
    Path("lazy.py").write_text("def suffix(): return 'new'")
    StepRunner().run([handle])"""
    edit(experiment, "exp.py", "print(build().fingerprint)", script)
    assert "is not what it was when the experiment was loaded" in experiment.command(sys.executable, "exp.py", status=1)


def test_a_script_without_a_main_guard_works(project):
    script = """
        import sys
        from pathlib import Path
        from marin_assets import StepRunner, step

        WORD = sys.argv[1]

        @step
        def make(output):
            Path(output, "out.txt").write_text(WORD)

        (path,) = StepRunner().run([make(name="made", version="dev")])
        print(Path(path, "out.txt").read_text())
    """
    assert project.command(sys.executable, project.write("run.py", script), "argument").endswith("\nargument\n")


def test_a_step_from_an_interactive_session_is_refused(project):
    code = "from marin_assets import step\n@step\ndef f(output): pass\nf(name='a', version='dev')"
    assert "Move it to a .py file" in project.command(sys.executable, "-c", code, status=1)


def test_the_syntax_hash_is_the_same_on_every_python():
    """The value is pinned, and so is checked on whichever Python runs the tests."""
    source = """
@decorate(1, -2.5, 3j, b"x", ..., None, True)
class A(Base, metaclass=Meta):
    async def f(self, a, /, b=1, *c, d: int = 0, **e) -> "A":
        x = f"{a!r:>{b}} {d:{b}.{b}f}" u"tail" f"{a=}{{}}" f""
        with open(a) as p, q:
            try:
                match [i async for i in c if i]:
                    case [1, *rest] | {"k": rest}:
                        return lambda z=1: {**e, z: x[1:2, ::3]}
            except* ValueError as error:
                raise
"""
    assert storage.hash_json(syntax.canonical(ast.parse(source).body))[:16] == "bee93e36db89f810"


def test_sysconfig_is_loaded_before_the_finder_that_asks_it(project):
    """On Python 3.13, every worker would otherwise fail at its next import."""
    code = (
        "import sys; from marin_assets.artifacts.user_code.modules import import_projects_from_source as start;"
        "start(); print(*sys.modules); import colorsys"
    )
    assert "_sysconfigdata" in project.command("python", "-c", code)
