"""Reads a tutorial as the things that its reader does, and does them.

A Python or YAML block is a file and a diff is an edit, of the last file that the text before it ends on: "`name`:".
A text block is what the shell block before it prints, with "..." for whatever is left out.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from marin_assets_tests.support.project import CHECKOUT

TUTORIALS = {path.stem: path for path in sorted(CHECKOUT.glob("docs/tutorials/*.md"))}
END_OF_WALK = "<!-- The tests run this page up to here, and only check the rest. -->"


@dataclass
class Block:
    language: str
    text: str
    file: str | None


def read_blocks(name, until=None):
    page, blocks, file = TUTORIALS[name].read_text(), [], None
    page = page[: page.index(until)] if until else page
    for named, language, text in re.findall(r"(?:`([\w.-]+)`:\n\n)?^```(\w+)\n(.*?)^```", page, re.M | re.S):
        assert language in ("python", "yaml", "diff", "sh", "text")
        assert named or language not in ("python", "yaml"), f"no file is named for {text}"
        file = named or file
        blocks.append(Block(language, text, None if language in ("sh", "text") else file))
    return blocks


def save(block):
    path, text = Path(block.file), block.text
    if block.language == "diff":
        lines = text.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in marks) for marks in (" -", " +"))
        assert path.read_text().count(old) == 1, f"{path} must have this once: {old}"
        text = path.read_text().replace(old, new)
    path.write_text(text)


def commands_in(text):
    """The arguments of each `marin-assets` command in a shell block."""
    return [shlex.split(found) for found in re.findall(r"\bmarin-assets ([^\n)]*)", text)]


def assert_shown(shown, output):
    """The lines come in the page's order. Numbers, the widths of columns and the user's name may differ."""

    def plain(line):
        return re.sub(r"users/[^/]+/", "users/", re.sub(r"\d[\d,]*(\.\d+)?(e[+-]\d+)?", "0", " ".join(line.split())))

    printed = map(plain, output.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(plain(part)) for part in line.split("..."))
        if line.strip(" ."):
            assert any(re.fullmatch(pattern, each) for each in printed), f"{line!r} is not in:\n{output}"


def walk(project, name, until=END_OF_WALK):
    """Returns what each shell block printed. The commands are those on the PATH."""
    outputs = []
    for block in read_blocks(name, until):
        if block.file:
            save(block)
        elif block.language == "sh":
            outputs.append(project.command("bash", "-ec", block.text))
            print(f"$ {block.text}{outputs[-1]}", flush=True)
            assert "Traceback" not in outputs[-1]
        else:
            assert_shown(block.text, outputs[-1])
    return outputs
