"""Small projects whose `main.use` is imported afresh, hashed and called, all in this process."""

import contextlib
import decimal
import importlib
import os
import random
import sys
import textwrap
from dataclasses import dataclass
from unittest import mock

from marin_assets.artifacts.user_code import Analyses
from marin_assets.artifacts.user_code.modules import import_projects_from_source

HEAD = "import os\n"


def write_files(folder, files):
    """`files` is the text of `main.py`, or a dict of texts by path. `$W` stands for the variable `WORD`."""
    for name, text in ({"main.py": files} if isinstance(files, str) else files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(text).replace("$W", 'os.environ["WORD"]')
        (folder / name).write_text(HEAD + text + "\n" if name.endswith(".py") else text)
    return folder


@contextlib.contextmanager
def imported(folder, **variables):
    """The module `main`. What importing and running it changes is undone afterwards."""
    generator, before = random.getstate(), set(sys.modules)
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
        decimal.localcontext(),
        contextlib.chdir(folder),
    ):
        import_projects_from_source()
        importlib.invalidate_caches()
        try:
            yield importlib.import_module("main")
        finally:
            random.setstate(generator)
            for name in set(sys.modules) - before:
                attributes = vars(sys.modules[name])
                if str(folder) in str(attributes.get("__file__") or attributes.get("__path__")):
                    del sys.modules[name]


@dataclass(frozen=True)
class Observation:
    hash: str
    result: str
    hash_after_running: str


def observe(folder, **variables):
    with imported(folder, **variables) as main:
        return Observation(Analyses()[main.use].hash, repr(main.use()), Analyses()[main.use].hash)
