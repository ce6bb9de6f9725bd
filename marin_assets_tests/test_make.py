"""Which Python `make` gives a new environment, on a machine whose interpreters and uv are stand-ins."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from marin_assets_tests.support.project import CHECKOUT

# The real interpreter, which claims another version and place and may lack a module.
PYTHON = """#!/bin/sh
case "$*" in
  --version) echo Python {version}; exit ;;
  "-m venv .uv") exit 1 ;;
  "-m pip --version") exit {pip_status} ;;
  "-m pip install"*) mkdir -p .uv/bin; echo "$0" > .uv/bin/uv; exit ;;
esac
for code; do :; done
exec {real} -I -S -c "
import sys, sysconfig
sysconfig.get_config_vars()['Py_GIL_DISABLED'] = {free_threaded}
sys.modules.update(dict.fromkeys(['bz2', 'ctypes', 'lzma', 'sqlite3', 'ssl', 'zlib'], sys), **dict.fromkeys({lacks}))
sys.version_info, sys.executable = (*map(int, '{version}'.split('.')), '{level}', 0), '$0'
$code"
"""
UV = """#!/bin/sh
mkdir -p "$6/bin" && echo "$5" > "$6/bin/python"
"""


class Machine:
    def __init__(self, root):
        self.root = root
        shutil.copy(CHECKOUT / "Makefile", root)
        shutil.copytree(CHECKOUT / "scripts", root / "scripts")
        self.program("tools/uv", UV)
        for name in ("make", "sh", "tr", "grep", "sort", "cut", "head", "mkdir", "rm"):
            (root / "tools" / name).symlink_to(shutil.which(name))

    def program(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def python(self, name, version, *, lacks=(), level="final", free_threaded=False, pip=True):
        settings = {"lacks": lacks, "level": level, "free_threaded": free_threaded, "pip_status": int(not pip)}
        return self.program(name, PYTHON.format(real=sys.executable, version=version, **settings))

    def make(self, target, *arguments):
        path = ":".join(str(self.root / folder) for folder in ("shims", "my programs", "tools"))
        environment = {"PATH": path, "HOME": str(self.root)}
        return subprocess.run(["make", target, *arguments], cwd=self.root, env=environment, capture_output=True)

    def chosen(self, *arguments, target=".venv/bin/python"):
        """The stand-ins write the interpreter's path into the file that they make."""
        result = self.make(target, *arguments)
        assert result.returncode == 0, result.stderr
        return Path((self.root / target).read_text().strip())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_newest_that_works_is_chosen(machine):
    machine.program("shims/python3.11", "#!/bin/sh\necho 'pyenv: python3.11: command not found'; exit 127")
    machine.python("shims/python3", "3.11.9")
    machine.python("shims/python3.12", "3.12.11", lacks=("sqlite3",))
    machine.python(".pyenv/versions/3.12.12t/bin/python3", "3.12.12", free_threaded=True)
    machine.python(".pyenv/versions/3.12.13rc1/bin/python3", "3.12.13", level="candidate")
    machine.python(".pyenv/versions/3.12.9/bin/python3", "3.12.9")
    newest = machine.python("my programs/python3.12", "3.12.10")
    assert machine.chosen() == newest


@pytest.mark.parametrize("folder", [".pyenv/versions/3.13.0", ".local/share/uv/python/cpython-3.13.0-linux"])
def test_one_that_is_not_on_the_path_is_found(machine, folder):
    machine.python("shims/python3", "3.11.9")
    newest = machine.python(f"{folder}/bin/python3", "3.13.0")
    assert machine.chosen() == newest


def test_a_later_version_than_we_support_is_the_last_resort(machine):
    later, supported = machine.python("shims/python3", "3.15.0"), machine.python("shims/python3.11", "3.11.2")
    assert machine.chosen() == supported
    supported.unlink()
    assert machine.chosen(target=".venv-docs/bin/python") == later


def test_a_named_python_wins_and_an_environment_stays(machine):
    named = machine.python("shims/python3.11", "3.11.9")
    machine.program("shims/python3.12", "#!/bin/sh\n: > asked")
    assert machine.chosen("PYTHON=python3.11") == machine.chosen() == named
    assert not (machine.root / "asked").exists()


@pytest.mark.parametrize("arguments", [[], ["PYTHON=python3"]])
def test_an_old_python_is_refused(machine, arguments):
    machine.python("shims/python3", "3.10.4")
    result = machine.make(".venv/bin/python", *arguments)
    assert result.returncode != 0 and b"Python 3.11 or later" in result.stderr
    assert not (machine.root / ".venv").exists()


def test_uv_is_installed_by_a_python_that_can(machine):
    machine.python("shims/python3.12", "3.12.0", pip=False)
    assert b"no Python with venv or pip" in machine.make(".uv/bin/uv").stderr
    with_pip = machine.python("shims/python3", "3.11.9")
    assert machine.chosen(target=".uv/bin/uv") == with_pip


@pytest.mark.parametrize(
    ("arguments", "dotenv", "expected"),
    [
        ([], None, b"ui quickstart\n"),
        ([], "# MARIN_EXPERIMENTS=mine.py", b"ui quickstart\n"),
        ([], "HF_HOME=hub\nexport MARIN_EXPERIMENTS=mine.py", b"ui\n"),
        (["MARIN_EXPERIMENTS=mine.py"], None, b"ui\n"),
    ],
)
def test_the_ui_shows_the_quickstart_unless_experiments_are_named(machine, arguments, dotenv, expected):
    machine.program(".venv/bin/marin-assets", '#!/bin/sh\necho "$@"')
    if dotenv:
        (machine.root / ".env").write_text(dotenv)
    assert machine.make("ui", "--old-file=install", *arguments).stdout == expected
