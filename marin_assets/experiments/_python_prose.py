"""English sentences from the documentation, docstrings and comments that come with Python."""

import json
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from marin_assets import step

# Some distributions ship these apart, and the text should depend on Python's version alone.
_OPTIONAL = {"distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle", "turtledemo", "venv"}
_DOCSTRING_OR_COMMENT = re.compile(r'"""(.*?)"""|((?:^[ \t]*#[^\n]*\n)+)', re.DOTALL | re.MULTILINE)
_WORD = re.compile(r"['(]?[A-Za-z][a-z]*(?:[-'][a-z]+)*[')]?[,;:.?]?")
_CODE_OR_LIST = re.compile(r"[=<>{}\[\]|\\@#/%$^~+]|--|::| - |\d{4}|XXX|TODO")
_LABEL = re.compile(r"^\w+( \w+)?: ")  # Such as "Note: ", or an argument's name.


def _texts() -> Iterator[tuple[str, str]]:
    """Each topic of `help()` and each module of the standard library, with its name."""
    from pydoc_data.topics import topics

    yield from ((f"help/{name}", text) for name, text in sorted(topics.items()))
    library = Path(sysconfig.get_path("stdlib"))
    for name in sorted(sys.stdlib_module_names - _OPTIONAL - {"pydoc_data"}):
        for path in sorted([*library.glob(f"{name}.py"), *library.glob(f"{name}/**/*.py")]):
            if {"test", "tests"}.isdisjoint((relative := path.relative_to(library)).parts):
                found = _DOCSTRING_OR_COMMENT.findall(path.read_text("utf-8", errors="replace"))
                text = "\n\n".join(docstring or re.sub(r"(?m)^[ \t]*#+", "", comment) for docstring, comment in found)
                yield relative.as_posix(), text


def _sentences(text: str) -> Iterator[str]:
    """Those that are mostly plain words. A comment often lacks its capital and its full stop, and is given them."""
    text = text.translate(str.maketrans("\u2018\u2019", "''", '*`"“”'))
    for paragraph in re.split(r"\n\s*\n", text):
        for sentence in re.split(r"(?<=[.?]) (?=[A-Z])", " ".join(paragraph.split())):
            sentence = _LABEL.sub("", sentence)
            words = sentence.split()
            is_prose = len(words) >= 5 and sum(bool(_WORD.fullmatch(word)) for word in words) >= 0.8 * len(words)
            if is_prose and sentence[0].isalpha() and not _CODE_OR_LIST.search(sentence):
                yield sentence[0].upper() + sentence[1:].rstrip(".:;,") + "." * (sentence[-1] != "?")


@step
def python_prose(output: str) -> None:
    """The English sentences in Python's help topics, docstrings and comments."""
    splits: dict[str, list[str]] = {"train": [], "validation": []}
    seen = set()
    for name, text in _texts():
        kept = []
        for sentence in _sentences(text):
            # Each sentence is kept once, so that a held-out module does not repeat the training text.
            if (words := tuple(re.findall(r"\w+", sentence.lower()))) not in seen:
                seen.add(words)
                kept.append(sentence)
        if kept:
            split = "validation" if zlib.crc32(name.encode()) % 10 == 0 else "train"
            splits[split].append(json.dumps({"id": name, "text": " ".join(kept)}) + "\n")
    for split, lines in splits.items():
        Path(output, f"{split}.jsonl").write_text("".join(lines))
