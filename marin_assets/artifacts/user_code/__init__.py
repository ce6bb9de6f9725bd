"""A user's function or class as a stored reference: where it is, its name and its hash."""

import importlib
import os
import sys
from typing import Any

from marin_assets.artifacts.user_code import code_hash
from marin_assets.artifacts.user_code.modules import import_file, is_library_module, is_project_file
from marin_assets.artifacts.user_code.stored_names import from_stored_name, stored_name
from marin_assets.errors import ConfigError, MarinError


class Analyses(dict[Any, code_hash.Analysis]):
    def __missing__(self, code: Any) -> code_hash.Analysis:
        return self.setdefault(code, code_hash.analyze(code))


def check(code: Any, where: str) -> None:
    """Refuse code that a worker could not find again by its name."""
    name = getattr(code, "__qualname__", None)
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    if name is None or not name.isidentifier() or module is None:
        kind = "a lambda" if name and name.endswith("<lambda>") else name or f"a {type(code).__name__}"
        raise ConfigError(
            f"{where} must be a function or class at the top level of a file, not {kind}: "
            "lambdas, closures and methods cannot be stored. Pass what it needs as arguments."
        )
    if module.__name__ == "__main__" and not getattr(module, "__file__", "<").endswith(".py"):
        raise ConfigError(f"{where}: {name} is defined in an interactive session. Move it to a .py file and import it.")
    if getattr(module, name, code) is not code:
        raise ConfigError(f"{where}: the name {name} refers to something else in {module.__name__}. Rename one.")


def _is_hashed(code: Any) -> bool:
    """Code from a file has a hash, unless it is ours or Python's. Anything else is known by its full name."""
    file = getattr(sys.modules[code.__module__], "__file__", None) or ""
    if is_library_module(code.__module__) or not file.endswith(".py"):
        return False
    return is_project_file(file) or code.__module__.partition(".")[0] not in sys.stdlib_module_names


def encode(code: Any, analyses: Analyses, *, with_location: bool) -> dict[str, Any]:
    if not _is_hashed(code):
        return {"$code": stored_name(code)}
    # A script is `__main__` when it runs and has another name when Dagster loads it, so its place is not in the recipe.
    reference: dict[str, Any] = {"$code": code.__qualname__, "hash": analyses[code].hash}
    if with_location:
        module = sys.modules[code.__module__]
        reference["globals"] = analyses[code].values
        reference["roots"] = analyses[code].roots
        reference["file"] = os.path.abspath(module.__file__ or "")
        if module.__spec__ and (module.__package__ or not is_project_file(module.__file__)):
            reference["module"] = module.__spec__.name
    return reference


def source_files(code: Any, analyses: Analyses) -> dict[str, str]:
    """The text of each file that the code's hash draws on."""
    return analyses[code].files if _is_hashed(code) else {}


def load(reference: dict[str, Any]) -> Any:
    name = reference["$code"]
    if "hash" not in reference:
        return from_stored_name(name)
    file = reference["file"]
    sys.path[:0] = [root for root in reference["roots"] if root not in sys.path]
    if "module" in reference and not is_project_file(file):
        module = importlib.import_module(reference["module"])
    else:
        package = reference.get("module", "").rpartition(".")[0]
        is_package = os.path.basename(file) == "__init__.py"
        module = importlib.import_module(reference["module"]) if is_package else import_file(file, package)
    if not hasattr(module, name):
        raise MarinError(f"importing {file} does not define {name}. Move it out of the `if __name__ == ...` block.")
    code = getattr(module, name)
    if (analysis := code_hash.analyze(code)).hash == reference["hash"]:
        return code
    start = f"{name} in {file} is not what it was when the experiment was loaded"
    differing = [key for key, value in reference["globals"].items() if analysis.values.get(key) != value]
    if differing:
        raise MarinError(
            f"{start}: the global {differing[0]} has another value when the file is imported again. "
            "If you edited it, run again. If it is set after import, or differs each time, pass it as an argument."
        )
    raise MarinError(f"{start}: a file was edited since. Run again, or reload the definitions in the UI.")
