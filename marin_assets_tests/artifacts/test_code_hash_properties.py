"""Over generated projects and edits: a function's hash follows its result, and ignores what cannot affect that.

A project is a chain of links. Each has a number of its own, and passes on a text that holds it and the earlier ones.
"""

import ast
import math
import random
from dataclasses import dataclass, replace

import pytest

from marin_assets_tests.support.code_projects import observe, write_files

# How a link keeps its number: top-level statements, and an expression for it. `@` makes its names unique.
HOLDERS = [
    ("X@ = {n}", "X@"),
    ("X@ = 0\nX@ = {n}", "X@"),
    ("X@ = {{}}\nX@['k'] = {n}", "X@['k']"),
    ("X@ = dict.fromkeys(str({n}))", "''.join(X@)"),
    ("X@ = []\nY@ = X@\nY@.append({n})", "X@"),
    ("def set@(n):\n    global X@\n    X@ = n\nset@({n})", "X@"),
    ("def make@(items):\n    return lambda: items[0]\nX@ = make@([{n}])", "X@()"),
    ("def X@(items=[{n}]):\n    return items", "X@()"),
    ("class X@:\n    _n = {n}", "X@._n"),
    ("class C@:\n    def __init__(self, n):\n        self.n = n\n"
     "    def get(self):\n        return self.n\nX@ = C@({n}).get", "X@()"),
    ("import datetime\nX@ = datetime.date.fromordinal({n})", "X@"),
    ("import functools\nX@ = functools.partial(pow, {n})", "X@(2)"),
    ("import random\nX@ = random.Random({n})", "X@.random()"),
    ("import enum\nX@ = enum.Enum('X@', dict(A={n}))", "X@.A.value"),
    ("X@ = {{}}\ndef add@(f):\n    X@['f'] = f\nN@ = {n}\n@add@\ndef g@():\n    return N@", "X@['f']()"),
    ("X@ = {{'n': {n}}}\ndef get@():\n    X@['seen'] = True\n    return X@['n']", "get@()"),
    ("import math\nmath.number@ = {n}", "math.number@"),
]  # fmt: skip
# How a link gets at the function of the one before: a top-level import, one inside the function, and the call.
ROUTES = [
    ("import {module}", "", "{module}.{name}()"),
    ("import {module} as alias@", "", "alias@.{name}()"),
    ("from {module} import {name}", "", "{name}()"),
    ("from {module} import {name} as other@", "", "other@()"),
    ("from {module} import *", "", "{name}()"),
    ("from {module} import {name}\nTABLE@ = [{name}]", "", "TABLE@[0]()"),
    ("", "import {module}", "{module}.{name}()"),
    ("", "from {module} import {name}", "{name}()"),
]


@dataclass(frozen=True)
class Link:
    holder: tuple[str, str]
    route: tuple[str, str, str]
    module: str
    number: int
    is_variable: bool
    ending: str = ""


def generate(chance):
    count = chance.randint(2, 4)
    modules = [chance.choice(["m{}", "package.m{}", "spread.m{}"]).format(index) for index in range(count - 1)]
    numbers = chance.sample([12, 21, 34, 43], count)
    return [
        Link(chance.choice(HOLDERS), chance.choice(ROUTES), module, number, chance.random() < 0.5)
        for module, number in zip([*modules, "main"], numbers, strict=True)
    ]


def link_source(links, index):
    link, function = links[index], "use" if index == len(links) - 1 else f"f{index}"
    number = f"int(os.environ['LINK_{index}'])" if link.is_variable else link.number
    earlier = {"module": links[index - 1].module, "name": f"f{index - 1}"}
    top, inner, call = (part.format(**earlier) for part in link.route) if index else ("", "", "''")
    lines = [top, link.holder[0].format(n=number), f"def {function}():", f"    {inner}"]
    text = "\n".join([*lines, f"    return {call} + str({link.holder[1]}) + {link.ending!r}"])
    return text.replace("\n@", "\n\0").replace("@", str(index)).replace("\0", "@")


def run(folder, links, restyle=lambda text: text):
    files = {link.module.replace(".", "/") + ".py": restyle(link_source(links, n)) for n, link in enumerate(links)}
    variables = {f"LINK_{index}": str(link.number) for index, link in enumerate(links)}
    return observe(write_files(folder, files | {"package/__init__.py": ""}), **variables)


def edited(links, index, chance):
    link = links[index]
    changes = [{"number": int(str(link.number)[::-1])}] * 3 + [{"ending": "!"}, {"holder": chance.choice(HOLDERS)}]
    return [*links[:index], replace(link, **chance.choice(changes)), *links[index + 1 :]]


def restyled(text, chance):
    """With other layout and quotes, and with comments, docstrings and functions that nothing uses."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and chance.random() < 0.5:
            node.body.insert(0, ast.Expr(ast.Constant("A docstring.")))
    unrelated = f"def unrelated():\n    import random\n    random.seed({chance.random()})"
    tree.body.insert(chance.randint(0, len(tree.body)), ast.parse(unrelated).body[0])
    return "\n".join(line + chance.choice(["", "  # a comment", "\n"]) for line in ast.unparse(tree).splitlines())


@pytest.fixture(autouse=True)
def _restore_math():
    yield

    for name in [name for name in vars(math) if name.startswith("number")]:
        delattr(math, name)


@pytest.mark.parametrize("seed", range(40))
def test_the_hash_follows_the_result_and_nothing_else(tmp_path, seed):
    chance = random.Random(seed)
    links = generate(chance)
    first = run(tmp_path / "first", links)
    assert first.hash == first.hash_after_running
    elsewhere = run(tmp_path / "elsewhere", links, lambda text: restyled(text, chance))
    assert (elsewhere.hash, elsewhere.result) == (first.hash, first.result)
    for index in range(len(links)):
        other = run(tmp_path / "first", edited(links, index, chance))
        assert other.hash != first.hash or other.result == first.result, links[index]
    reversed_numbers = [replace(link, number=int(str(link.number)[::-1])) for link in links]
    assert run(tmp_path / "first", reversed_numbers).result != first.result
