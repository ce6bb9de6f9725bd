"""From a crawl of HTML pages to a checkpoint, with no network. It needs the `curation` extra.

The crawl is made from the documentation that comes with Python, and is given what real ones have: menus, mirrors, pages
in other languages, addresses, and a page that quotes an evaluation.
"""

import ast
import html
import json
import sysconfig
import tokenize
from pathlib import Path

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    LlamaConfig,
    StepRunner,
    decontaminate,
    deduplicate,
    extract_text,
    filter_language,
    filter_quality,
    mask_pii,
    normalize_text,
    split_documents,
    step,
    tokenized,
    train_lm,
    train_tokenizer,
)
from marin_assets.experiments._python_text import PYTHON, VERSION

PAGE = """<!doctype html>
<html><head><title>{title}</title></head><body>
<nav><a href="/">Home</a> <a href="/library">Library</a> <a href="/search">Search</a></nav>
<main><article>{body}</article></main>
<footer>This site uses cookies. <a href="/privacy">Privacy policy</a></footer>
</body></html>
"""
QUESTION = "Which kind of object remembers the variables of the function in which it was defined, after that returns?"
# FineWeb's rules, except that a programming manual may have many "words" that are only symbols.
RULES: dict[str, dict] = {
    "gopher_repetition": {},
    "gopher_quality": {"max_non_alpha_words_ratio": 0.5},
    "c4": {"filter_no_terminal_punct": False},
    "fineweb": {},
}
ABROAD = {
    "de": "Diese Seite erklärt, wie man eine Datei öffnet, ihren Inhalt Zeile für Zeile liest und sie wieder schließt.",
    "fr": "Cette page explique comment ouvrir un fichier, lire son contenu ligne par ligne, puis le refermer.",
    "es": "Esta página explica cómo abrir un archivo, leer su contenido línea por línea y volver a cerrarlo.",
}


def library_docstrings() -> dict[str, str]:
    """Those of the standard library's plain modules, and of their classes and functions."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                found[f"{path.stem}.{getattr(node, 'name', 'index')}"] = text.encode(errors="replace").decode()
    return found


@step
def crawl(output: str) -> None:
    """Python's documentation as web pages, and the evaluation item that one of them gives away."""
    from pydoc_data.topics import topics

    texts = {f"library/{name}": text for name, text in library_docstrings().items() if len(text) > 300}
    texts |= {f"reference/{name}": text for name, text in sorted(topics.items())}
    for number, (name, text) in enumerate(list(texts.items())):
        if number % 10 == 0:
            texts[f"web-mirror/{name}"] = text + "\n\nMirrored from the manual." * (number % 20 == 0)
        elif number % 25 == 1:
            texts[name] = f"{text}\n\nSend corrections of this page to editor{number}@docs.example.org, or call us."
        elif number % 100 == 3:
            texts[name] = f"{text}\n\nTest yourself. {QUESTION} The answer is a closure."
    texts |= {f"translations/{language}": text for language, text in ABROAD.items()}
    for name, text in texts.items():
        body = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in text.split("\n\n"))
        path = Path(output, "pages", f"{name}.html")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PAGE.format(title=html.escape(name), body=body), encoding="utf-8")
    item = {"query": QUESTION, "choices": ["a closure", "a tuple"], "gold": 0}
    Path(output, "quiz.jsonl").write_text(json.dumps(item) + "\n")


def build() -> ArtifactStep:
    raw, name = crawl(name=f"raw/{PYTHON}-crawl", version=VERSION), f"curated/{PYTHON}-crawl"
    pages = extract_text(f"{name}-1-text", raw / "pages", VERSION)
    pages = normalize_text(f"{name}-2-normalized", pages, VERSION)
    pages = filter_language(f"{name}-3-english", pages, VERSION)
    pages = filter_quality(f"{name}-4-quality", pages, VERSION, rules=RULES)
    pages = mask_pii(f"{name}-5-masked", pages, VERSION)
    pages = deduplicate(f"{name}-6-distinct", pages, VERSION, method="exact")
    pages = deduplicate(f"{name}-7-dissimilar", pages, VERSION)
    pages = decontaminate(f"{name}-8-decontaminated", pages, raw / "quiz.jsonl", VERSION)
    pages = split_documents(f"{name}-9-split", pages, VERSION, validation=0.1)
    tokenizer = train_tokenizer(f"tokenizers/{PYTHON}-crawl", pages, 1024, VERSION)
    return train_lm(
        name=f"checkpoints/{PYTHON}-curated",
        version=VERSION,
        model=LlamaConfig(128, hidden_dim=64, intermediate_dim=192, num_heads=2, num_kv_heads=2, num_layers=2),
        optimizer=AdamConfig(learning_rate=6e-3, warmup=0.05),
        datasets={tokenized(f"tokenized/{PYTHON}-crawl", pages, tokenizer, VERSION): 1.0},
        batch_size=8,
        num_train_steps=200,
    )


if __name__ == "__main__":
    StepRunner().run([build()])
