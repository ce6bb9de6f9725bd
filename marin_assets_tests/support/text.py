"""Made-up text with enough structure for a small model to learn."""

import json
import random

_SUBJECTS = ["The cat", "A small dog", "My sister", "The old farmer", "Every child", "Our neighbour"]
_VERBS = ["sees", "paints", "follows", "forgets", "carries", "counts"]
_OBJECTS = ["the red ball", "three apples", "a wooden boat", "the garden gate", "some letters", "the moon"]


def sentences(count, seed=0):
    generator = random.Random(seed)

    def sentence():
        return " ".join(map(generator.choice, (_SUBJECTS, _VERBS, _OBJECTS))) + "."

    return [" ".join(sentence() for _ in range(generator.randint(1, 4))) for _ in range(count)]


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}) + "\n" for text in texts)
