"""Token caches as Levanter lays them out."""

import json

import numpy as np
import tensorstore


def _write_array(path, values, chunk):
    inner = {
        "chunk_shape": [chunk // 4],
        "codecs": [{"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1}}],
    }
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk]}},
        "codecs": [{"name": "sharding_indexed", "configuration": inner}],
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/"}, "metadata": metadata}
    array = tensorstore.open(spec, create=True, dtype=tensorstore.int64, shape=[1 << 54]).result()
    array[: len(values)].write(values).result()


def write_levanter_cache(folder, parts, chunk=256):
    """`parts` maps names to lists of documents. A single one without a name is a consolidated cache."""
    for name, documents in parts.items():
        _write_array(folder / name / "input_ids/data", np.concatenate(documents), chunk)
        _write_array(
            folder / name / "input_ids/offsets", [len(documents), *np.cumsum(list(map(len, documents)))], chunk
        )
    ledger = {
        "total_num_rows": sum(map(len, parts.values())),
        "shard_rows": {name: len(documents) for name, documents in parts.items()},
        "is_finished": True,
        "finished_shards": list(parts),
        **({} if "" in parts else {"layout": "sharded"}),
    }
    (folder / "shard_ledger.json").write_text(json.dumps(ledger))
