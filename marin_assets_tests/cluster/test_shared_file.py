import json

import pytest

from marin_assets import ResourceConfig, deduplicate
from marin_assets_tests.curation.corpora import random_texts
from marin_assets_tests.support.project import VERSION

pytestmark = pytest.mark.cluster


def test_two_workers_deduplicate_one_large_file_through_a_bucket(project, bucket):
    texts = random_texts(500)
    padding = " " * 120_000  # It makes the file large, and costs no time.
    project.write("in.jsonl", "".join(f"{json.dumps({'text': text})}{padding}\n" for text in [*texts, *texts[::5]]))
    one = deduplicate("one", "in.jsonl", VERSION, resources=ResourceConfig.with_cpu(cpu=1))
    two = deduplicate("two", "in.jsonl", VERSION, resources=ResourceConfig.with_cpu(cpu=1, replicas=2))
    project.build(one, two)
    alone, shared = (project.folder(handle).record() for handle in (one, two))
    assert (shared.digest, list(shared.files)) == (alone.digest, list(alone.files))
    assert shared.summary["removed"] == 100
