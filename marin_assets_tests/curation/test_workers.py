"""Whole steps on several workers, which take turns in this process."""

import contextlib
import dataclasses
import gzip
import io
import json
import os
import random
import tracemalloc
import uuid

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from marin_assets import MarinError, ResourceConfig, deduplicate, keep_top, normalize_text, storage, tokenized
from marin_assets.artifacts.graph.recipe import Job, Rank
from marin_assets.data import cache_parts, cache_writer, fast_encoder
from marin_assets.data.cache_files import Documents
from marin_assets.data.curation import large_files, passes
from marin_assets.data.readers import kind_of, scan_rows
from marin_assets.data.readers.parts import FilePart, cut_file
from marin_assets.data.reading import Reading
from marin_assets.steps import cores
from marin_assets.steps.curation.recipe import Curate
from marin_assets.steps.tokens.tokenized import Tokenize
from marin_assets_tests.curation.corpora import random_texts


def job_of(recipe, output, rank, number=0):
    sources = {source.label: source.observe(None, False) for source in recipe.sources()}
    return Job("a", "dev", output, {}, sources, ResourceConfig.with_cpu(cpu=1), id, rank, {}, "", number)


def share(handle, output, workers, rounds=None):
    """Returns how many rounds it took."""
    for number in range(rounds or handle.recipe.rounds):
        jobs = [job_of(handle.recipe, output, Rank(index, workers), number) for index in range(workers)]
        (is_last,) = {handle.recipe.build_share(job) for job in jobs}
        if is_last:
            return number + 1
    return None


def build(handle, output):
    handle.recipe.build(job_of(handle.recipe, output, Rank()))
    names = (name for name in storage.list_files(output) if not name.startswith(".progress/"))
    return {name: storage.read_bytes(storage.join(output, name)) for name in names}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch, tmp_path):
    pass_over, sizes = Curate.pass_over, {"task_bytes": 20_000, "shard_characters": 30_000}
    monkeypatch.setattr(Curate, "pass_over", lambda *a, **k: dataclasses.replace(pass_over(*a, **k), **sizes))
    monkeypatch.setattr(passes, "BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(large_files, "PART_BYTES", 9000)
    make_writer, token_sizes = Tokenize._writer, {"task_bytes": 20_000, "shard_tokens": 5000}
    monkeypatch.setattr(Tokenize, "_writer", lambda *a: dataclasses.replace(make_writer(*a), **token_sizes))
    monkeypatch.setattr(cache_parts, "PART_BYTES", 9000)
    monkeypatch.setattr(cache_parts, "SHARED_FROM_BYTES", 0)
    monkeypatch.setattr("sys.setswitchinterval", id)
    monkeypatch.chdir(tmp_path)


def write_corpus(extension):
    """A small file and a large one in one task, and a third. Some outputs are larger than their inputs."""
    generator = random.Random(0)
    texts = [*random_texts(120, words=30), "日本語 " * 3000, "é" * 900, "long " * 6000]
    rows = [{"text": generator.choice(texts[:120]), "score": generator.randrange(3)} for _ in range(300)]
    for text in texts[120:]:
        rows.insert(generator.randrange(300), {"text": text, "score": 1})
    rows = [row | {"text": None} if number % 9 == 4 else row for number, row in enumerate(rows)]
    for name, some in {"a": rows[:6], "b": rows[6:-9], "c": rows[-9:]}.items():
        with storage.create(os.path.abspath(f"in/{name}{extension}")) as file:
            if extension == ".parquet":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(some), file, 11, compression="none")
            else:
                ends = generator.choices(["\n", "\r\n", "\n\n", "\r"], k=len(some))
                lines = (json.dumps(row, ensure_ascii=False) + end for row, end in zip(some, ends, strict=True))
                file.write("".join(lines).encode("utf-8-sig"))


STEPS = {
    "normalize": (normalize_text, {}, 3),
    "top": (keep_top, {"share": 0.4}, 4),
    "exact": (deduplicate, {"method": "exact"}, 5),
    "against": (deduplicate, {"method": "exact", "against": "in/b.*"}, 5),
    "minhash": (deduplicate, {"threshold": 1}, 6),
}


@pytest.mark.parametrize(
    ("step", "extension"), [*((step, ".jsonl") for step in STEPS), ("normalize", ".parquet"), ("exact", ".parquet")]
)
def test_workers_that_share_a_large_file_write_the_bytes_that_one_does(tmp_path, step, extension, capsys, monkeypatch):
    write_corpus(extension)
    function, arguments, rounds = STEPS[step]
    handle, output = function("a", "./in", "dev", skip_bad_records=True, **arguments), f"memory://{uuid.uuid4().hex}"
    expected = build(handle, str(tmp_path / "one"))
    assert sum(name.startswith("removed/00000") for name in expected) >= 4
    capsys.readouterr()
    assert share(handle, output, 3) == rounds
    counts = [int(line.split()[-2]) for line in capsys.readouterr().out.splitlines()]
    assert len(counts) == 3 and min(counts) > 40
    monkeypatch.delattr(passes.Pass, "write_shard")  # Nothing is left to write.
    monkeypatch.setattr(passes.Pass, "_batches", None)
    assert build(handle, output) == expected
    storage.remove(output)


@pytest.mark.parametrize(("step", "rounds"), [("normalize", 1), ("top", 2), ("exact", 3), ("minhash", 4)])
def test_without_a_large_file_there_are_two_rounds_fewer(tmp_path, monkeypatch, step, rounds):
    write_corpus(".jsonl")
    monkeypatch.setattr(large_files, "PART_BYTES", 1 << 20)
    function, arguments, _ = STEPS[step]
    assert share(function("a", "./in", "dev", skip_bad_records=True, **arguments), str(tmp_path / "a"), 2) == rounds


@pytest.mark.parametrize(("rounds", "workers"), [(2, 2), (3, 1), (4, 2), (5, 1)])
def test_an_interrupted_step_resumes_on_another_number_of_workers_and_replaces_a_lost_shard(tmp_path, rounds, workers):
    write_corpus(".jsonl")
    handle, output = deduplicate("a", "./in", "dev", method="exact", skip_bad_records=True), str(tmp_path / "a")
    share(handle, output, 3, rounds)
    storage.remove(f"{output}/removed/00000-00002.parquet")
    if workers > 1:
        share(handle, output, workers)
    assert build(handle, output) == build(handle, str(tmp_path / "one"))


@pytest.mark.parametrize("extension", [".jsonl", ".parquet"])
def test_workers_that_share_a_large_file_write_the_tokens_that_one_does(
    tmp_path, small_tokenizer, extension, monkeypatch
):
    write_corpus(extension)
    handle = tokenized("a", "./in", small_tokenizer, "dev", validation=f"in/b{extension}", skip_bad_records=True)
    expected, output = build(handle, str(tmp_path / "one")), f"memory://{uuid.uuid4().hex}"
    assert {"train/00000-00004.tokens", "skipped/validation/00000.jsonl"} <= expected.keys()
    assert share(handle, output, 3) == 2
    monkeypatch.delattr(cache_writer.CacheWriter, "_finish_task")  # Nothing is left to write.
    assert build(handle, output) == expected
    storage.remove(output)


def test_skipped_records_are_kept_if_only_one_worker_finished_the_last_round(tmp_path, small_tokenizer):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + f"broken{' ' * 10_000}\n" * 2)
    (tmp_path / "0.jsonl").write_text(f'{{"text": "b"}}{" " * 20_000}')  # So that the shard is not the first worker's.
    handle, output = tokenized("a", "*.jsonl", small_tokenizer, "dev", skip_bad_records=True), str(tmp_path / "a")
    share(handle, output, 4, rounds=1)
    handle.recipe.build_share(job_of(handle.recipe, output, Rank(3, 4), 1))
    assert storage.exists(f"{output}/train/00001-00000.tokens")
    assert build(handle, output) == build(handle, str(tmp_path / "one"))


def test_the_tokens_of_a_large_row_group_are_not_held_in_memory(tmp_path, small_tokenizer, monkeypatch):
    def encode(self, texts, fast):
        lengths = np.full(len(texts), 1 << 18)
        return Documents(np.ones(lengths.sum(), self.dtype), lengths, lengths, lengths)

    pyarrow.parquet.write_table(pyarrow.table({"text": random_texts(200)}), "a.parquet", 100)
    monkeypatch.setattr(cache_writer.CacheWriter, "encode", encode)
    monkeypatch.setattr(cache_parts, "BATCH_CHARACTERS", 1)
    recipe, output = tokenized("a", "a.parquet", small_tokenizer, "dev").recipe, str(tmp_path / "a")
    recipe.build_share(job_of(recipe, output, Rank(0, 2)))  # What is loaded only once is not to be counted.
    tracemalloc.start()
    try:
        recipe.build_share(job_of(recipe, output, Rank(1, 2)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < storage.size(f"{output}/.progress/train/00000-part-00001") / 2


def test_no_part_is_used_once_the_fast_encoder_has_given_a_wrong_id(tmp_path, small_tokenizer, monkeypatch):
    write_corpus(".jsonl")
    handle, calls = tokenized("a", "./in", small_tokenizer, "dev", skip_bad_records=True), []
    expected, encode = build(handle, str(tmp_path / "one")), fast_encoder.FastEncoder.encode_pieces

    def wrong(self, texts):
        calls.append(texts)
        if len(calls) > 6:
            raise fast_encoder.EncoderMismatch(texts[0][:9])
        return encode(self, [text[1:] for text in texts])

    monkeypatch.setattr(fast_encoder.FastEncoder, "encode_pieces", wrong)
    share(handle, str(tmp_path / "a"), 2)
    assert len(calls) > 6
    assert build(handle, str(tmp_path / "a")) == expected


def test_a_bad_record_in_a_shared_file_is_named_by_its_line(tmp_path, small_tokenizer):
    lines = [json.dumps({"text": text}) for text in random_texts(100)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:90], "", "broken", *lines[90:]]))
    for handle in (normalize_text("a", "a.jsonl", "dev"), tokenized("b", "a.jsonl", small_tokenizer, "dev")):
        with pytest.raises(MarinError, match=r"a\.jsonl, line 92: not valid JSON"):
            share(handle, str(tmp_path / handle.name), 2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("part_bytes", [1, 2, 7, 30])
def test_the_parts_of_a_file_have_each_of_its_records_once(tmp_path, name, part_bytes):
    content = '\ufeff{"text": "é"}\r\n\r\n{"text": "b"}\r{"text": "c\u2028"}\n\ufeff{"text": "d"}\n \nBZh1AY&SY\n[\n{'
    (path := tmp_path / name).write_bytes(content.encode() + b"\n\xff\xfe\xc3")
    reading, found, lines = Reading(skip_bad_records=True), [], 0
    for part in cut_file(str(path), path.stat().st_size, kind_of(name, reading), reading, part_bytes):
        part.lines_before = lines
        found += scan_rows(str(path), reading, part=part)
        lines += part.lines
    assert found == list(scan_rows(str(path), reading))
    assert len(found) == 8


def test_a_part_in_which_no_line_starts_is_not_read_to_the_end_of_the_file(monkeypatch):
    file = io.BytesIO(b"a\r" * 500_000)
    monkeypatch.setattr(storage, "open_file", lambda path: contextlib.nullcontext(file))
    assert list(scan_rows("a.txt", Reading(), part=FilePart(100, 200))) == []
    assert file.tell() < 200_000


LINES = '{"text": "a"}\n' * 9


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", gzip.compress(LINES.encode()), {}),
        ("a.jsonl", LINES.encode("utf-16"), {}),
        ("a.jsonl", LINES.encode("utf-16-le"), {}),
        ("a.jsonl", LINES.encode(), {"encoding": "shift_jis"}),
        ("a.jsonl", LINES.encode(), {"sample_count": 2}),
        ("a.jsonl", f"[\n{LINES}]".encode(), {}),
        ("a.jsonl", b'{\r\n"text": "a"\r\n}\r\n', {}),
        ("a.json", LINES.encode(), {}),
        ("a.txt", LINES.encode(), {"document": "paragraph"}),
        ("a.csv", LINES.encode(), {}),
    ],
)
def test_a_file_whose_records_cannot_be_found_from_its_middle_is_not_cut(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    reading = Reading(**options)
    assert cut_file(str(tmp_path / name), len(content), kind_of(name, reading), reading, 5) == []


@pytest.mark.parametrize(
    ("is_on_cluster", "resources", "expected"),
    [
        (False, ResourceConfig.with_cpu(), 64),
        (True, ResourceConfig.with_cpu(), 1),
        (True, ResourceConfig.with_cpu(cpu=2.5), 3),
        (True, ResourceConfig.with_tpu("v6e-4"), 64),
    ],
)
def test_a_pod_uses_the_cores_that_it_asked_for(monkeypatch, is_on_cluster, resources, expected):
    monkeypatch.setattr(cores, "machine_cores", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    job = Job("a", "dev", "", {}, {}, resources, id, Rank(is_on_cluster=is_on_cluster), {}, "")
    assert normalize_text("a", "./in", "dev").recipe.processes(job) == expected
    cores.limit_tokenizer_threads(job)
    assert os.environ.get("RAYON_NUM_THREADS") == (str(expected) if is_on_cluster else None)


def test_a_slurm_task_uses_the_cores_that_it_was_granted(monkeypatch):
    monkeypatch.setattr(cores, "machine_cores", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    job = Job("a", "dev", "", {}, {}, ResourceConfig.with_cpu(), id, Rank(is_on_cluster=True), {}, "")
    assert cores.usable_cores(job) == 8
