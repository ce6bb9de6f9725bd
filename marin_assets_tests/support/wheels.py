"""Packages that no index has."""

import textwrap
import zipfile


def make_wheel(folder, name, version, files):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(file, content)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def make_unbuildable(folder):
    """A source folder whose build prints a long log, and then fails with `no compiler`."""
    folder.mkdir(parents=True)
    settings = """
        [build-system]
        requires = []
        build-backend = "backend"
        backend-path = ["."]
    """
    (folder / "pyproject.toml").write_text(textwrap.dedent(settings))
    backend = """
        import sys

        print("checking for one more header\\n" * 500, file=sys.stderr)
        sys.exit("no compiler\\n" + "see the manual\\n" * 5)
    """
    (folder / "backend.py").write_text(textwrap.dedent(backend))
    return folder
