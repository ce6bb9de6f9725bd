"""Which language a text is in."""

import tempfile
from collections.abc import Callable, Sequence

from marin_assets import storage
from marin_assets.data.curation.documents import Decision, Document, removed
from marin_assets.errors import MarinError

Identify = Callable[[str], tuple[str, float]]

_SAMPLES, _SAMPLE_CHARACTERS = 4, 500


def _built_in() -> tuple[Identify, Sequence[str]]:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    return identifier.classify, identifier.labels


def _fast_text(path: str) -> tuple[Identify, Sequence[str]]:
    try:
        from fasttext.FastText import _FastText
    except ImportError:
        raise MarinError("a fastText model needs the package fasttext, which the extra has up to Python 3.12") from None

    with tempfile.TemporaryDirectory() as folder:
        if not storage.is_local(copy := path):
            storage.copy_file(path, copy := storage.join(folder, "model"))
        try:
            model = _FastText(copy)
        except ValueError:
            raise MarinError(f"{path} is not a fastText model") from None

    def identify(text: str) -> tuple[str, float]:
        labels, scores = model.predict(" ".join(text.split()))
        return (labels[0].removeprefix("__label__"), min(float(scores[0]), 1.0)) if labels else ("und", 0.0)

    return identify, [label.removeprefix("__label__") for label in model.get_labels()]


def _sample(text: str) -> str:
    """From all over the text, whose start is often a menu or a licence."""
    if len(text) <= _SAMPLES * _SAMPLE_CHARACTERS:
        return text
    starts = (number * (len(text) - _SAMPLE_CHARACTERS) // (_SAMPLES - 1) for number in range(_SAMPLES))
    return " ".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)


def language_filter(languages: Sequence[str], min_score: float, model: str | None) -> Callable[[Document], Decision]:
    identify, known = _fast_text(model) if model else _built_in()
    if unknown := [language for language in languages if language not in known]:
        raise MarinError(f"the model knows no language {unknown[0]!r}. It knows {', '.join(sorted(known)[:200])}.")

    def process(document: Document) -> Decision:
        language, score = identify(_sample(document.text))
        document = document.with_fields(language=language, language_score=round(score, 3))
        if languages and round(score, 3) < min_score:
            return removed(document, "language: uncertain")
        if languages and language not in languages:
            return removed(document, f"language: {language}")
        return Decision(document)

    return process
