"""Whatever changes a function's result changes its hash. Each case shows that it does change the result."""

import pytest

from marin_assets_tests.support.code_projects import observe, write_files

SPEAKER = "class Speaker:\n  def __init__(self, word): self.word = word\n  def say(self): return self.word\n"
TABLE = "X = {}\ndef register(f):\n  X[f.__name__] = f\n  return f"

# The top of the file, and what the function returns. `$W` goes from "ab" to "ba".
VALUES = {
    "assigned twice": ('X = "plain"\nX = os.environ.get("WORD", X)\ndef use():\n  str(X)\n  return X', None),
    "order of a dict": ("X = dict.fromkeys($W)", "''.join(X)"),
    "order of a filtered dict": ("S = {'z'}\nX = dict.fromkeys(c for c in $W if c not in S)", "list(X)"),
    "date": ("import datetime\nX = datetime.date.fromordinal(int($W, 16))", "X"),
    "duration": ("import datetime\nX = datetime.timedelta(int($W, 16))", "X"),
    "template": ("import string\nX = string.Template($W)", "X.substitute()"),
    "decimal": ("import decimal\nX = decimal.Decimal(int($W, 16))", "X"),
    "fraction": ("import fractions\nX = fractions.Fraction(1, int($W, 16))", "X"),
    "deque": ("import collections\nX = collections.deque($W)", "X"),
    "range": ("X = range(int($W, 16))", "X"),
    "bytearray": ("X = bytearray($W.encode())", "X"),
    "itemgetter": ("import operator\nX = operator.itemgetter($W.index('a'))", "X('xy')"),
    "list or tuple": ("X = (list if $W == 'ab' else tuple)('xy')", "X"),
    "closure": ("def make(words): return lambda: words[0]\nX = make([$W])", "X()"),
    "closure over an object": (SPEAKER + "def make(s): return lambda: s.say()\nX = make(Speaker($W))", "X()"),
    "bound method": (SPEAKER + "X = Speaker($W).say", "X()"),
    "method of a string": ("X = $W.upper", "X()"),
    "method of a pattern": ("import re\nX = re.compile($W).match", "bool(X('ab'))"),
    "partial": ("import functools\nX = functools.partial(str.upper, $W)", "X()"),
    "default": ("def X(words=[$W]): return words", "X()"),
    "attribute of a function": ("def X(): return X.word\nX.word = $W", "X()"),
    "private class attribute": ("class X:\n  _word = $W", "X._word"),
    "attribute of a base": ("class B:\n  word = $W\nclass X(B): pass", "X.word"),
    "slots": ("class S:\n  __slots__ = ('w',)\nX = S()\nX.w = $W", "X.w"),
    "named tuple": ("import typing\nclass X(typing.NamedTuple):\n  w: str = $W", "X().w"),
    "subclass of str": ("class S(str): pass\nX = S($W)", "X"),
    "default factory": (
        "import dataclasses as d\n@d.dataclass\nclass X:\n  w: str = d.field(default_factory=$W.upper)",
        "X().w",
    ),
    "field of a model": ("import pydantic\nclass X(pydantic.BaseModel):\n  w: str = $W", "X().w"),
    "compiled template": ("import jinja2\nX = jinja2.Template($W)", "X.render()"),
    "defaultdict": ("import collections\nX = collections.defaultdict(int, {$W: 0})", "list(X)"),
    "enum": ("import enum\nclass X(enum.Enum):\n  A = $W", "X.A.value"),
    "path": ("import pathlib\nX = pathlib.Path($W)", "X"),
    "array": ("import numpy\nX = numpy.array(list($W))", "X"),
    "array of objects": ("import numpy\nX = numpy.array([$W, None])", "X"),
    "deeply nested": ("X = $W\nfor _ in range(30): X = [X]", "X"),
    "cycle": ("X = [$W]\nX.append(X)", "X"),
    "one of two lambdas": ("X = (lambda: 1, lambda: 2)[$W == 'ab']", "X()"),
    "one of two definitions": ("if $W == 'ab':\n  def X(): return 1\nelse:\n  def X(): return 2", "X()"),
    "one of two builtins": ("X = min if $W == 'ab' else max", "X(1, 2)"),
    "cached closure": ("import functools\ndef make(w): return functools.cache(lambda: w[0])\nX = make([$W])", "X()"),
    "object of a library": ("import difflib\nX = difflib.SequenceMatcher(a=$W, b='ab')", "X.a"),
    "cache that starts full": ("X = {'w': $W}\ndef get():\n  X['n'] = 1\n  return X['w']", "get()"),
    "random generator": ("import random\nX = random.Random($W)", "X.random()"),
    "generator": ("X = (c for c in $W)", "next(X)"),
    "hash object": ("import hashlib\nX = hashlib.md5($W.encode())", "X.hexdigest()"),
    "beside a lock": ("import threading, types\nX = types.SimpleNamespace(lock=threading.Lock(), w=$W)", "X.w"),
    "through globals()": ("globals()['X'] = $W", "X"),
    "by reflection": ("X = $W", "globals()['X']"),
    "order without repeats": ("seen = set()\nX = {c: seen.add(c) for c in $W if c not in seen}", "list(X)"),
    "order beside a set": ("def load(text):\n  seen = set()\n  return dict.fromkeys(text)\nX = load($W)", "list(X)"),
    "list beside a set": ("def make(t):\n  w = list(t) + list({'z'})\n  return lambda: w\nX = make($W)", "X()"),
    "length of a deque": ("import collections\nX = collections.deque(maxlen=int($W, 16))", "X.maxlen"),
    "special attribute": ("class X:\n  __version__ = $W", "X.__version__"),
    "name of a function": ("def X(): pass\nX.__name__ = $W", "X.__name__"),
    "annotation": ("import typing\nX = typing.Literal[$W]", "typing.get_args(X)"),
    "annotation of a field": ("import typing\nclass X:\n  w: typing.Literal[$W]", "X.__annotations__"),
    "generated class": ("import dataclasses\nX = dataclasses.make_dataclass('X', [('w', str, $W)])", "X().w"),
    "attribute of a member": ("import enum\nclass X(enum.Enum):\n  A = 1\n  def __init__(s, _): s.w = $W", "X.A.w"),
    "metadata of a field": (
        "import dataclasses as d\n@d.dataclass\nclass X:\n  w: int = d.field(metadata={'help': $W})",
        "d.fields(X)[0].metadata",
    ),
    "library state": ("import decimal\ndecimal.getcontext().prec = int($W, 16)", "decimal.Decimal(1) / 3"),
}


def source(case):
    top, result = VALUES[case]
    return top if result is None else f"{top}\ndef use(): return {result}"


def assert_noticed(before, after):
    assert before.result != after.result
    assert before.hash != after.hash


@pytest.mark.parametrize("case", VALUES)
def test_a_value_from_the_environment_counts(tmp_path, case):
    write_files(tmp_path, source(case))
    assert_noticed(observe(tmp_path, WORD="ab"), observe(tmp_path, WORD="ba"))


@pytest.mark.parametrize("case", [case for case in VALUES if "$W" in VALUES[case][0]])
def test_a_value_from_a_file_counts(tmp_path, case):
    text = "import pathlib\n" + source(case).replace("$W", "pathlib.Path('word.txt').read_text()")
    assert_noticed(*(observe(write_files(tmp_path, {"main.py": text, "word.txt": word})) for word in ("ab", "ba")))


INDIRECT = {
    "in a late module": {"main.py": "def use():\n  import late\n  return late.X", "late.py": "X = $W"},
    "in a parser": {
        "main.py": "import argparse\nP = argparse.ArgumentParser()\nP.add_argument('-w', default=$W)\n"
        "def use(): return P.parse_args([]).w"
    },
}
READS = [
    "[line for line in open('word.txt', encoding='utf-8')]",
    "[line for line in pathlib.Path('word.txt').open('rt')]",
    "numpy.genfromtxt('word.txt', dtype=str)",
    "os.environ['EXP_' + 'word'.upper()]",
    "os.environ['exp'.upper() + '_WORD']",
    "[value for name, value in os.environ.items() if name.startswith('EXP_')]",
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("case", INDIRECT)
def test_what_stands_in_for_a_value_counts_however_it_is_read(tmp_path, case, read):
    files = {name: "import numpy, pathlib\n" + text.replace("$W", read) for name, text in INDIRECT[case].items()}
    assert_noticed(*(observe(write_files(tmp_path, files | {"word.txt": w}), EXP_WORD=w) for w in ("ab", "ba")))


def test_a_special_token_is_no_secret(tmp_path):
    write_files(tmp_path, "X = os.environ['STOP_TOKEN']\ndef use(): return X")
    assert_noticed(*(observe(tmp_path, STOP_TOKEN=word) for word in ("### Human:", "### Question:")))


# `$N` goes from 171 to 172, by an edit and by the environment.
THIRD = "import decimal\ndef use(): return decimal.Decimal(1) / 3"
EDITS = {
    "plugin": {
        "main.py": "from table import X\ndef use():\n  import plugin\n  return X['word']()",
        "table.py": TABLE,
        "plugin.py": "from table import register\nN = $N\n@register\ndef word(): return N",
    },
    "plugin under a name": {
        "main.py": "import table\ndef use():\n  import plugins.a\n  return table.X['w']()",
        "table.py": "X = {}\ndef register(name):\n  def add(f): X[name] = f\n  return add",
        "plugins/a.py": "import table\nN = $N\n@table.register('w')\ndef word(): return N",
    },
    "plugin of a registry object": {
        "main.py": "from table import X\ndef use():\n  import plugin\n  return X.items",
        "table.py": "class R:\n  def __init__(self): self.items = []\n  def keep(self, n): self.items += [n]\nX = R()",
        "plugin.py": "from table import X\nX.keep($N)",
    },
    "plugin by subclassing": {
        "main.py": "from base import B\ndef use():\n  import plugin\n  return [c.n for c in B.kinds]",
        "base.py": "class B:\n  kinds = []\n  def __init_subclass__(cls): cls.kinds.append(cls)",
        "plugin.py": "from base import B\nclass C(B):\n  n = $N",
    },
    "subclasses": "class B: pass\nclass C(B):\n  n = $N\ndef use(): return [c.n for c in B.__subclasses__()]",
    "single dispatch": "import functools\nN = $N\n@functools.singledispatch\ndef f(x): pass\n"
    "@f.register\ndef _(x: int): return N\ndef use(): return f(1)",
    "star import": {
        "main.py": "from defaults import X\nfrom local import *\ndef use(): return X",
        "defaults.py": "X = 0",
        "local.py": "X = $N",
    },
    "star import of a star import": {
        "main.py": "X = 0\nfrom a import *\ndef use(): return X",
        "a.py": "from b import *",
        "b.py": "X = $N",
    },
    "module __getattr__": {
        "main.py": "import lazy\ndef use(): return lazy.X",
        "lazy.py": "def __getattr__(name):\n  if name == 'X': return $N\n  raise AttributeError(name)",
    },
    "library state": "import decimal\ndecimal.getcontext().prec = $N\n" + THIRD,
    "library state by an alias": "from decimal import getcontext\nc = getcontext()\nc.prec = $N\n" + THIRD,
    "library state by a function": "import decimal\ndef setup(n):\n  c = decimal.getcontext()\n  c.prec = n\n"
    "setup($N)\n" + THIRD,
    "library state by a call": "import decimal\ndecimal.setcontext(decimal.Context($N))\n" + THIRD,
    "library state by an import": {
        "main.py": "import settings\n" + THIRD,
        "settings.py": "import decimal\ndecimal.getcontext().prec = $N",
    },
    "library state by an inner import": {
        "main.py": "import decimal\ndef use():\n  import settings\n  return decimal.Decimal(1) / 3",
        "settings.py": "import decimal\ndecimal.getcontext().prec = $N",
    },
    "seed": "from random import seed, random\n_ = seed($N)\ndef use(): return random()",
    "variable that is set": "os.environ['OTHER'] = str($N)\ndef use(): return os.environ['OTHER']",
    "patched constant": {
        "main.py": "import helper\nhelper.N = $N\ndef use(): return helper.get()",
        "helper.py": "def get(): return N",
    },
    "patched function": {
        "main.py": "import helper, patch\ndef use(): return helper.get()",
        "helper.py": "def get(): return 0",
        "patch.py": "import helper\nN = $N\nsetattr(helper, 'get', lambda: N)",
    },
    "patched method": "class C:\n  def __len__(self): return 0\nN = $N\nC.__len__ = lambda self: N\n"
    "def use(): return len(C())",
    "patched by an inner import": {
        "main.py": "import helper\ndef use():\n  import patch\n  return helper.N",
        "helper.py": "N = 0",
        "patch.py": "import helper\nhelper.N = $N",
    },
    "alias in a late module": {
        "main.py": "def use():\n  from late import X\n  return X",
        "late.py": "X = []\nY = X\nY.append($N)",
    },
    "module by its name": {
        "main.py": "import importlib\ndef use(name='a'): return importlib.import_module(f'plugins.{name}').N",
        "plugins/a.py": "N = $N",
    },
    "module as a value": {
        "main.py": "import importlib\nM = importlib.import_module('he' + 'lper')\ndef use(): return M.N",
        "helper.py": "N = $N",
    },
    "getattr of a module": {"main.py": "import helper\ndef use(): return getattr(helper, 'N')", "helper.py": "N = $N"},
    "class named in quotes": "import pydantic\nclass A(pydantic.BaseModel):\n  b: list['B']\n"
    "class B(pydantic.BaseModel):\n  n: int = $N\nA.model_rebuild()\ndef use(): return A(b=[{}]).b[0].n",
    "global named in a query": "import pandas\nLOW = $N\n"
    "def use(): return len(pandas.DataFrame({'n': [172]}).query('n > @LOW'))",
    "exec": "exec('X = %d' % $N)\ndef use(): return X",
    "walrus": "[(X := n) for n in [$N]]\ndef use(): return X",
    "beside the main block": "if __name__ == '__main__': pass\nelse: X = $N\ndef use(): return X",
}


def filled(case, number):
    files = {"main.py": EDITS[case]} if isinstance(EDITS[case], str) else EDITS[case]
    return {name: text.replace("$N", number) for name, text in files.items()}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_counts(tmp_path, case):
    assert_noticed(*(observe(write_files(tmp_path, filled(case, number))) for number in ("171", "172")))


@pytest.mark.parametrize("case", EDITS)
def test_a_variable_counts_wherever_an_edit_does(tmp_path, case):
    write_files(tmp_path, filled(case, "int($W)"))
    before = observe(tmp_path, WORD="171")
    assert_noticed(before, observe(tmp_path, WORD="172"))
    assert before.hash == before.hash_after_running


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("import random\n{}\n{}\ndef use(): return random.random()", "random.seed(1)", "random.seed(2)"),
        ("def use():\n  import late\n  return late.X\0X = []\n{}\n{}", "X.append(1)", "X.append(2)"),
        ("def use():\n  import late\n  return late.X\0A = 1\n{}\n{}", "X = A", "A = 2"),
    ],
)
def test_the_order_of_statements_counts(tmp_path, text, first, second):
    texts = (text.format(*order).split("\0") for order in ((first, second), (second, first)))
    files = (dict(zip(("main.py", "late.py"), each, strict=False)) for each in texts)
    assert_noticed(*(observe(write_files(tmp_path, each)) for each in files))


def test_a_file_that_a_module_imported_later_reads_counts(tmp_path):
    files = {
        "main.py": "def use():\n  import late\n  return late.X",
        "late.py": "import pathlib\nX = (pathlib.Path(__file__).parent / 'words' / 'one.txt').read_text()",
    }
    assert_noticed(*(observe(write_files(tmp_path, files | {"words/one.txt": word})) for word in ("ab", "ba")))


def test_a_docstring_counts_where_it_is_read(tmp_path):
    text = "def prompt():\n  '{}'\ndef use(): return prompt.__doc__"
    assert_noticed(*(observe(write_files(tmp_path, text.format(word))) for word in ("ab", "ba")))


def test_the_source_of_its_module_stands_in_for_a_value_without_a_hash(tmp_path):
    text = "import hashlib\nX = hashlib.md5()\ndef use(): return X.hexdigest()\nOTHER = {}  # {}"
    first, commented, edited = (observe(write_files(tmp_path, text.format(*each))).hash for each in ("1a", "1b", "2a"))
    assert first == commented != edited
