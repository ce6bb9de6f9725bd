"""What must not change a hash: the process, the checkout's place, having run, a rotated secret, and an upgrade."""

import cProfile
import json
import pstats
import sys

import pytest

from marin_assets import storage
from marin_assets.artifacts import user_code
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.user_code import Analyses
from marin_assets.artifacts.user_code.modules import MIRROR
from marin_assets.errors import MarinError
from marin_assets_tests.support.code_projects import imported, observe, write_files
from marin_assets_tests.support.project import CHECKOUT

MEMOIZE = """
import functools, time
def memoize(f):
  cache, calls = {}, 0
  @functools.wraps(f)
  def wrapper(n):
    nonlocal calls
    calls += 1
    wrapper.last = time.time()
    if n not in cache: cache[n] = f(n)
    return cache[n]
  return wrapper
"""
WORDS = "WORDS = {'alpha', 'beta', 'gamma', 'delta', 'epsilon', 'zeta'}\n"

# These are hashed by their values, so that the rest of their file does not count either.
ORDINARY = {
    "cache": "C = {}\ndef put(): C[1] = 2\ndef get(): return C[1]\ndef use(): return put(), get()",
    "cache that is passed on": "C = {}\ndef put(c): c[1] = 2\ndef use(): return put(C)",
    "counter": "N = 0\ndef use():\n  global N\n  N += 1",
    "statistics": "import collections\nS = collections.Counter(a=1)\ndef use(): S['b'] += 1",
    "loaded on first use": "M = None\ndef use():\n  global M\n  if M is None: M = object(), os.getpid()",
    "made on first use": "def use():\n  global M\n  M = os.getpid()\n  return bool(M)",
    "decorator with a cache": MEMOIZE + "@memoize\ndef f(n): return n\ndef use(): return f(1)",
    "lru_cache": "import functools\n@functools.lru_cache\ndef f(n): return n\ndef use(): return f(1)",
    "default as a cache": "def use(memo={}): memo[1] = 2",
    "counter on a function": "def use(): use.calls += 1\nuse.calls = 0",
    "cache of a class": "class C:\n  _seen = {}\n  @classmethod\n  def see(cls): cls._seen[1] = 2\ndef use(): C.see()",
    "count of instances": "class C:\n  n = 0\n  def __init__(self): C.n += 1\ndef use(): C()",
    "singleton": "class C:\n  _one = None\n  def __new__(cls):\n    cls._one = cls._one or object.__new__(cls)\n"
    "    return cls._one\ndef use(): C()",
    "cache of an object": "class C:\n  def __init__(self): self.seen = []\n  def see(self): self.seen.append(1)\n"
    "X = C().see\ndef use(): X()",
    "cached property": "import functools\nclass C:\n  @functools.cached_property\n  def n(self): return 1\n"
    "X = C()\ndef use(): return X.n",
    "defaultdict": "import collections\nD = collections.defaultdict(list)\ndef use(): D['new']",
    "logger": "import logging\nL = logging.getLogger(__name__)\ndef use(): L.debug('x')",
    "lock": "import threading\nL = threading.Lock()\ndef use():\n  with L: pass",
    "sentinel": "S = object()\ndef use(x=S): return x is S",
    "iterator": "import itertools\nI = itertools.count()\ndef use(): next(I)",
    "seeded generator": "import random\nR = random.Random(0)\ndef use(): R.random()",
    "unseeded generator": "import numpy\nR = numpy.random.default_rng()\ndef use(): R.random()",
    "set": WORDS + "def use(): return len(WORDS)",
    "dict from a set": WORDS + "X = {w: len(w) for w in WORDS}\nY = dict(X)\ndef use(): return len(Y)",
    "dict filled from a set": WORDS + "X = {}\nfor w in WORDS: X[w] = 1\ndef use(): return len(X)",
    "dict from a table of sets": "import collections\nS = collections.defaultdict(set)\nS[0].update('abcdefg')\n"
    "X = dict.fromkeys(S[0])\ndef use(): len(X)",
    "vocabulary": "import tokenizers\nM = tokenizers.models.WordLevel(dict(zip('abcdefg', range(7))), 'a')\n"
    "X = tokenizers.Tokenizer(M).get_vocab()\ndef use(): X['a']",
    "closure over a set's list": WORDS + "def make(w): return lambda: len(w)\nX = make(list(WORDS))\ndef use(): X()",
    "read from a file": "with open(__file__) as file: X = file.read(6)\ndef use(): X",
    "parsed arguments": "import argparse\nP = argparse.ArgumentParser()\nA = P.parse_args([])\ndef use(): A",
    "place of the file": "import pathlib\nH = pathlib.Path(__file__).parent\nU = f'sqlite:///{H}/x'\ndef use(): H, U",
    "environment": "E = os.environ\ndef use(): E.get('X')",
    "enum and dataclass": "import dataclasses, enum, typing\nT = typing.TypeVar('T')\nclass E(enum.Flag):\n  A = 1\n"
    "@dataclasses.dataclass(slots=True)\nclass D(typing.Generic[T]):\n  e: E = E.A\nX = D()\ndef use(): X.e | E(0)",
    "abstract class": "import abc\nclass A(abc.ABC): pass\nclass B(A): pass\ndef use(): isinstance(B(), A)",
    "decimal context": "import decimal\nC = decimal.Context(5)\ndef use(): C.divide(1, 3)",
    "config": "from marin_assets import AdamConfig\nC = AdamConfig(learning_rate=0.1)\ndef use(): C.learning_rate",
    "seed from the clock": "import random, time\nS = time.time()\nrandom.seed(S)\ndef use(): pass",
}
WITHOUT_A_VALUE = {
    "time of import": "import datetime\nT = datetime.datetime.now()\nU = T + datetime.timedelta(1)\ndef use(): T, U",
    "id of the run": "import uuid\nI = uuid.uuid4()\ndef use(): I",
    "timer": "import time\nclass T:\n  def __init__(self): self.start = time.time()\n  def read(self): self.start\n"
    "X = T().read\ndef use(): X()",
    "connection": "import sqlite3\nC = sqlite3.connect(':memory:')\ndef use(): C.close()",
    "parser": "import argparse\nP = argparse.ArgumentParser()\ndef use(): P.parse_args([])",
    "log file": "L = open('log.txt', 'a', encoding='utf-8')\ndef use(): L.write('x'), L.close()",
    "validator": "import pydantic\nclass M(pydantic.BaseModel): n: int\nT = pydantic.TypeAdapter(list[M])\n"
    "def use(): T.validate_python([])",
    "queue": "import queue\nQ = queue.Queue()\ndef use(): Q.put(1)",
}
STABLE = ORDINARY | WITHOUT_A_VALUE
HASH_ALL = """
import json, pathlib, sys
from marin_assets_tests.support.code_projects import observe
print(json.dumps({folder.name: observe(folder).hash for folder in pathlib.Path(sys.argv[1]).iterdir()}))
"""


@pytest.mark.parametrize("case", STABLE)
def test_running_changes_nothing(tmp_path, case):
    seen = observe(write_files(tmp_path, STABLE[case]))
    assert seen.hash == seen.hash_after_running


@pytest.mark.parametrize("case", ORDINARY)
def test_the_rest_of_the_file_changes_nothing(tmp_path, case):
    extra = "\nimport json\nOTHER = [1]\ndef other(): OTHER.append(json.dumps(2))\nother()\nprint(OTHER)"
    extra += "\nclass Other:\n  def __init__(self): self._fields = self._abc_impl = 1"
    first, second = (observe(write_files(tmp_path, ORDINARY[case] + end)) for end in ("", extra))
    assert first.hash == second.hash


def test_every_process_and_checkout_gets_the_same_hash(project, monkeypatch):
    hashes = []
    for seed in "12":
        for case, text in STABLE.items():
            write_files(project.root / f"checkout{seed}" / case, text)
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        output = project.command(sys.executable, "-c", HASH_ALL, project.root / f"checkout{seed}", cwd=CHECKOUT)
        hashes.append(json.loads(output))
    assert hashes[0] == hashes[1] and hashes[0].keys() == STABLE.keys()


def test_a_clusters_copy_of_the_project_gets_the_same_hash(tmp_path):
    here = tmp_path / "project"
    there = tmp_path / "job" / MIRROR / here.relative_to("/")
    first, second = (observe(write_files(folder, ORDINARY["place of the file"])) for folder in (here, there))
    assert first.hash == second.hash


STEPS = """
    import random
    from marin_assets import StepRunner, step
    @step
    def first(output): random.seed(0)
    @step
    def second(output, *, n): random.seed(n)
    def use(): pass
    handles = [first(name="a", version="dev"), second(name="b", version="dev", n={0})]
    def finish():
        StepRunner().run([])
        return [{0}]
"""


def test_other_handles_of_a_script_do_not_count(tmp_path):
    fingerprints = []
    for number in (1, 2):
        with imported(write_files(tmp_path, STEPS.format(number))) as main:
            fingerprints.append([handle.fingerprint for handle in main.handles])
    assert fingerprints[0][0] == fingerprints[1][0] and fingerprints[0][1] != fingerprints[1][1]


SECRETS = """
    TOKEN = os.environ["SERVICE_TOKEN"]
    HEADERS = {"Authorization": f"Bearer {TOKEN}", "raw": TOKEN.encode(), "word": $W}
    DATABASE, END = os.environ["DATABASE"], os.environ["EOS_TOKEN"]
    def use(): return TOKEN, HEADERS, DATABASE, END
"""


def test_nothing_that_is_stored_depends_on_a_secret(tmp_path):
    def stored(**changes):
        usual = {"SERVICE_TOKEN": "first-secret", "DATABASE": "pg://me:one@db/a", "EOS_TOKEN": "<|endoftext|>"}
        with imported(write_files(tmp_path, SECRETS), **usual | {"WORD": "ab"} | changes) as main:
            return user_code.encode(main.use, Analyses(), with_location=True)

    assert stored() == stored(SERVICE_TOKEN="second-secret", DATABASE="pg://me:two@db/a")
    for change in ({"WORD": "ba"}, {"DATABASE": "pg://me:one@db/b"}, {"EOS_TOKEN": "<|end_of_turn|>"}):
        assert stored(**change)["hash"] != stored()["hash"]


def test_a_secret_in_a_file_of_settings_does_not_count(tmp_path):
    text = "for line in open('.env').read().split(): os.environ.update([line.split('=')])\ndef use(): pass"
    settings = ("SERVICE_TOKEN=first-secret N=1", "SERVICE_TOKEN=second-secret N=1", "SERVICE_TOKEN=first-secret N=2")
    first, rotated, edited = (observe(write_files(tmp_path, {"main.py": text, ".env": each})).hash for each in settings)
    assert first == rotated != edited


def test_a_worker_accepts_another_order_of_a_dict(tmp_path):
    write_files(tmp_path, "X = dict.fromkeys($W)\ndef use(): return X")
    with imported(tmp_path, WORD="ab") as main:
        reference = user_code.encode(main.use, Analyses(), with_location=True)
    with imported(tmp_path, WORD="ba") as main:
        assert user_code.load(reference) is main.use


def test_a_calendar_step_stays_cached_when_its_token_is_rotated(project):
    text = """
        from marin_assets import step
        TOKEN = os.environ["SERVICE_TOKEN"]
        @step
        def fetch(output):
            with open(output + "/out.txt", "w") as file: file.write(str(bool(TOKEN)))
    """
    runs = []
    for token in ("first-secret", "second-secret"):
        with imported(write_files(project.root, text), SERVICE_TOKEN=token) as main:
            runs.append(project.build(main.fetch(name="a", version="2026.06.28")))
    assert (runs[0].built, runs[1].cached) == (["a"], ["a"])


def test_a_worker_names_an_object_that_was_replaced_after_import(tmp_path):
    with imported(write_files(tmp_path, "import string\nX = string.Template('a')\ndef use(): return X")) as main:
        reference = user_code.encode(main.use, Analyses(), with_location=True)
        assert user_code.load(reference) is main.use
        main.X.template = "b"
        with pytest.raises(MarinError, match="the global X has another value"):
            user_code.load(reference)


GRAPH = """
    from marin_assets import step
    ITEMS = [str(n) for n in range(int(os.environ["COUNT"]))]
    @step
    def one(output, *, n): return ITEMS[n]
    def build(): return [one(name=f"s{n}", version="dev", n=n) for n in range(len(ITEMS))]
"""


def test_the_cost_of_hashing_grows_no_faster_than_the_graph(project):
    calls = []
    for count in (1, 100, 400):
        with imported(write_files(project.root, GRAPH), COUNT=str(count)) as main, cProfile.Profile() as profile:
            for decision in project.plan(*main.build()).values():
                assert len(list(decision.handle.fingerprints())) == 2
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] <= 4 * calls[1]


def test_a_later_graph_sees_what_has_changed_since_the_last(tmp_path):
    def fingerprint():
        return lineage(main.build())[0].fingerprint

    with imported(write_files(tmp_path, GRAPH), COUNT="2") as main:
        earlier, first = lineage(main.build()), fingerprint()
        main.ITEMS[1] = "changed"
        second = fingerprint()
        write_files(tmp_path, GRAPH.replace("ITEMS[n]", "ITEMS[-n]"))
        assert len({first, second, fingerprint()}) == 3
        assert earlier[0].fingerprint == first


RELEASED = {
    "main.py": """
        import dataclasses, enum, functools, re
        import helper
        from marin_assets import step
        TABLE, PATTERN, CACHE = {"b": (1, 2.5), "a": {$W}}, re.compile("a+"), {}
        TABLE["c"] = functools.partial(helper.scale, 2)
        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Options:
            size: int = 3
        def use(default=Options()):
            from late import suffix
            CACHE[1] = Colour.RED
            return TABLE, PATTERN, suffix()
        @step
        def make(output, *, options): use()
    """,
    "helper.py": "def scale(a, b): return a * b",
    "late.py": "def suffix(): return '!'",
}
RELEASED_HASH = "3dc838210d6cedb6a9ad379ff789e2a766b371de392cbb5e025ac6cbf492e5cd"
RELEASED_FINGERPRINT = "ab8b74ed0ce61aa41d3b30f204b7e710582efad11a436d394cdae8521fa18991"


def test_the_hashes_of_release_0_1_are_still_known(tmp_path):
    """The two values were computed by that release."""
    with imported(write_files(tmp_path, RELEASED), WORD="ab") as main:
        assert Analyses().released_hash(main.use) == RELEASED_HASH
        handle = main.make(name="a", version="dev", options=[main.Options(), {main.Colour.RED}])
        assert list(handle.fingerprints()) == [handle.fingerprint, RELEASED_FINGERPRINT]
        assert handle.fingerprint != RELEASED_FINGERPRINT


def test_stored_code_is_checked_by_the_hash_that_it_was_stored_with(tmp_path):
    with imported(write_files(tmp_path, RELEASED), WORD="ab") as main:
        reference = {"$code": "use", "hash": RELEASED_HASH, "globals": {}, "roots": [], "file": main.__file__}
        assert user_code.load(reference) is main.use
        with pytest.raises(MarinError, match="a later release"):
            user_code.load(reference | {"hash_version": 99})
        storage.write_bytes(str(tmp_path / "late.py"), b"def suffix(): return '?'")
        with pytest.raises(MarinError, match="a file was edited"):
            user_code.load(reference)
