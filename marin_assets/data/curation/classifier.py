"""A small model that predicts a document's score: ridge regression on hashed words and pairs of words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.numpy
from scipy import sparse, stats

from marin_assets import storage
from marin_assets.data.curation.documents import Batch, Decision, Document
from marin_assets.data.curation.ranking import HOLD_OUT, hash_fraction, number_in
from marin_assets.data.curation.words import Words, depends_on_marks, split_at_marks, split_words
from marin_assets.errors import MarinError, check_format

FORMAT = 2
"""The formats differ in how words are split. Where the training texts do not tell them apart, 1 is written."""
MODEL_FILE = "classifier.safetensors"
MIN_DOCUMENTS = 20

_FEATURE_BITS = 20
_PENALTIES = (0.01, 0.1, 1.0, 10.0)


def _counts(texts: Sequence[str], version: int = FORMAT) -> Any:
    words, parts = Words.of(texts, split_at_marks if version == 1 else split_words), []
    remaining, text_indices = words.remaining, words.text_indices
    for length, hashes in words.ngram_hashes(2):
        parts.append((text_indices[remaining >= length], hashes[remaining >= length] >> np.uint64(64 - _FEATURE_BITS)))
    rows, columns = (np.concatenate(part).astype(np.int32) for part in zip(*parts, strict=True))
    return sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (len(texts), 1 << _FEATURE_BITS))


def _weighted(counts: Any, idf: np.ndarray) -> Any:
    """TF-IDF, with rows of length one."""
    features = counts.copy()
    features.data = (1 + np.log(counts.data)) * idf[counts.indices]
    norms = np.sqrt(np.asarray(features.multiply(features).sum(axis=1)).ravel())
    features.data /= np.repeat(np.maximum(norms, 1e-12), np.diff(features.indptr))
    return features


@dataclass(frozen=True)
class Classifier:
    idf: np.ndarray
    weights: np.ndarray
    bias: float
    format: int = FORMAT

    @classmethod
    def fit(cls, counts: Any, labels: np.ndarray, penalty: float) -> "Classifier":
        from sklearn.linear_model import Ridge

        frequency = np.bincount(counts.indices, minlength=counts.shape[1])
        idf = np.where(frequency > 1, np.log((1 + len(labels)) / (1 + frequency)) + 1, 0).astype(np.float32)
        used, weights = np.flatnonzero(idf), np.zeros(len(idf), np.float32)
        if not len(used):
            raise MarinError("no word occurs in more than one of the documents, so there is nothing to learn")
        ridge = Ridge(penalty, solver="lsqr", tol=1e-6).fit(_weighted(counts, idf)[:, used], labels)
        weights[used] = ridge.coef_
        return cls(idf, weights, float(ridge.intercept_))

    def _predict(self, counts: Any) -> np.ndarray:
        return _weighted(counts, self.idf) @ self.weights + self.bias

    def add_scores(self, batch: Batch, key: str) -> list[Decision]:
        counts = _counts([document.text for document in batch.documents], self.format)
        scores = self._predict(counts).round(4).tolist()
        return [Decision(each.with_fields(**{key: score})) for each, score in zip(batch.documents, scores, strict=True)]

    def save(self, folder: str) -> None:
        used = np.flatnonzero(self.idf)
        arrays = {"features": used, "rarity": self.idf[used], "weights": self.weights[used]}
        arrays |= {"bias": np.array([self.bias]), "format": np.array([self.format])}
        storage.write_bytes(storage.join(folder, MODEL_FILE), safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, folder: str) -> "Classifier":
        if (path := storage.locate(folder, MODEL_FILE)) is None:
            raise MarinError(f"{folder} is not a classifier: it has no {MODEL_FILE}")
        arrays = safetensors.numpy.load(storage.read_bytes(path))
        check_format(path, arrays["format"].item(), FORMAT)
        idf, weights = np.zeros((2, 1 << _FEATURE_BITS), np.float32)
        idf[arrays["features"]], weights[arrays["features"]] = arrays["rarity"], arrays["weights"]
        return cls(idf, weights, arrays["bias"].item(), arrays["format"].item())


def train_on(documents: Iterable[Document], key: str, held_out: float) -> tuple[Classifier, dict[str, Any]]:
    labelled = [(document.text, number_in(document, key)) for document in documents]
    return train([text for text, _ in labelled], [score for _, score in labelled], held_out)


def train(texts: Sequence[str], scores: Sequence[float], held_out: float) -> tuple[Classifier, dict[str, Any]]:
    """The metrics are from documents that neither the model nor the choice of its penalty has seen."""
    if len(texts) < MIN_DOCUMENTS:
        raise MarinError(f"a classifier needs at least {MIN_DOCUMENTS} labelled documents, and there are {len(texts)}")
    if min(scores) == max(scores):
        raise MarinError(f"every document has the label {scores[0]:g}, so there is nothing to learn")
    fractions, labels = np.array([hash_fraction(text, 0, HOLD_OUT) for text in texts]), np.array(scores)
    counts = sparse.vstack([_counts(texts[start : start + 1000]) for start in range(0, len(texts), 1000)], "csr")
    is_test = fractions <= np.quantile(fractions, held_out)
    is_tuning = ~is_test & (fractions >= np.quantile(fractions, 1 - (1 - held_out) / 5))
    is_fitting = ~is_test & ~is_tuning
    if not is_fitting.any():
        raise MarinError("nearly all of the documents are copies of each other, so none can be held out")

    def tuning_error(penalty: float) -> float:
        model = Classifier.fit(counts[is_fitting], labels[is_fitting], penalty)
        return float(np.square(model._predict(counts[is_tuning]) - labels[is_tuning]).sum())

    penalty = min(_PENALTIES, key=tuning_error)
    model = Classifier.fit(counts[~is_test], labels[~is_test], penalty)
    metrics = _metrics(model._predict(counts[is_test]), labels[is_test], float(np.median(labels[~is_test])))
    model = replace(model, format=FORMAT if any(map(depends_on_marks, texts)) else 1)
    return model, {"training_documents": int((~is_test).sum()), "penalty": penalty, **metrics}


def _metrics(predicted: np.ndarray, labels: np.ndarray, constant: float) -> dict[str, Any]:
    best = np.argsort(-predicted, kind="stable")[: -(-len(labels) // 10)]
    can_rank = np.ptp(predicted) > 0 and np.ptp(labels) > 0
    metrics = {
        "mean_absolute_error": np.abs(predicted - labels).mean(),
        "mean_absolute_error_of_a_constant": np.abs(constant - labels).mean(),
        "rank_correlation": stats.spearmanr(predicted, labels).statistic if can_rank else 0,
        "mean_label": labels.mean(),
        "mean_label_of_the_best_tenth": labels[best].mean(),
    }
    return {"held_out_documents": len(labels), **{name: round(float(value), 4) for name, value in metrics.items()}}
