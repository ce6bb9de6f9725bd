"""How fast the loader feeds one host from a bucket that is 50 ms away. docs/benchmarks.md has the method."""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from marin_assets import AdamConfig, storage
from marin_assets.data.token_cache import FORMAT, INDEX_TYPE, MANIFEST_FILE
from marin_assets_tests.cluster.rig.servers import minio

SEQ_LEN, HOST_ROWS, VOCAB_SIZE, DOCUMENT_TOKENS = 4096, 256, 50257, 1024
SHARDS, SHARD_TOKENS = 64, 1 << 24
DELAY_SECONDS, CACHE = 0.05, "s3://store/tokens"


class Result(NamedTuple):
    tokens_per_second: float
    requests_per_batch: float
    fetched_per_used: float
    cpu_ms_per_batch: float


def write_cache() -> None:
    """Every shard has the same random ids. Nothing on the way can tell, and MinIO copies faster than it receives."""
    ids = np.random.default_rng(0).integers(1, VOCAB_SIZE, SHARD_TOKENS, dtype="<u2")
    ids[DOCUMENT_TOKENS - 1 :: DOCUMENT_TOKENS] = 0
    index = np.zeros(SHARD_TOKENS // DOCUMENT_TOKENS, INDEX_TYPE)
    index["token_end"] = index["byte_end"] = np.arange(1, len(index) + 1) * DOCUMENT_TOKENS
    names = [f"train/{number:05d}" for number in range(SHARDS)]
    for suffix, array in {".tokens": ids, ".index": index}.items():
        storage.write_bytes(first := f"{CACHE}/{names[0]}{suffix}", array.tobytes())
        for name in names[1:]:
            storage.request(first, "cp_file", f"{CACHE}/{name}{suffix}")
    shards = [{"name": name, "documents": len(index), "tokens": SHARD_TOKENS, "bytes": SHARD_TOKENS} for name in names]
    manifest = {"format": FORMAT, "dtype": "<u2", "bos_id": None, "eos_id": 0, "splits": {"train": shards}}
    storage.write_json(f"{CACHE}/{MANIFEST_FILE}", manifest)


def run_proxy(listener: socket.socket, port: int, traffic: Any) -> None:
    """Holds each request back, and counts the requests and the bytes of the answers. Requests have no body."""

    async def connect(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection("127.0.0.1", port)

        async def answer() -> None:
            with contextlib.suppress(ConnectionError):
                while content := await server.read(1 << 20):
                    traffic[1] += len(content)
                    to_client.write(content)
                    await to_client.drain()

        answering = asyncio.create_task(answer())
        with contextlib.closing(to_server), contextlib.closing(to_client):
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while request := await client.readuntil(b"\r\n\r\n"):
                    traffic[0] += 1
                    await asyncio.sleep(DELAY_SECONDS)
                    to_server.write(request)
            answering.cancel()

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener, backlog=512)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def distant(url: str) -> Iterator[tuple[str, Any]]:
    """A proxy's address, and its counts. It has a process of its own, so as not to share the loader's GIL."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        traffic = context.Array("q", 2, lock=False)
        proxy = context.Process(target=run_proxy, args=(listener, int(url.rpartition(":")[2]), traffic), daemon=True)
        proxy.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", traffic
        finally:
            proxy.terminate()


def measure(shuffle_block: int | None, hosts: int, steps: int, traffic: Any) -> Result:
    """From a cold start to the last step, so that no read is done before the clock starts or left when it stops."""
    import jax

    from marin_assets.lm.config.mesh import MeshShape
    from marin_assets.lm.sharding import Runtime, make_mesh
    from marin_assets.training.config import TrainingSettings
    from marin_assets.training.data_settings import DataSettings
    from marin_assets.training.objective import NextToken, checked_batches
    from marin_assets.training.read_ahead import ReadAhead
    from marin_assets.training.token_data import open_token_data

    data = DataSettings(datasets={CACHE: 1}, num_train_steps=steps, shuffle_block=shuffle_block)
    settings = TrainingSettings(optimizer=AdamConfig(), batch_size=HOST_ROWS * hosts, seq_len=SEQ_LEN)
    batches = open_token_data(data, settings, str).batches
    runtime = Runtime(make_mesh(MeshShape(), jax.devices()[:1]), "cpu", "f32")
    objective = NextToken(checked_batches(batches, VOCAB_SIZE), SEQ_LEN)
    traffic[:], began, cpu_began = (0, 0), time.perf_counter(), time.process_time()
    with contextlib.closing(ReadAhead(objective, runtime, lambda number: HOST_ROWS, range(steps))) as loader:
        tokens = sum(jax.block_until_ready(batch).inputs.size for batch in loader)
    seconds, cpu_seconds, (requests, size) = time.perf_counter() - began, time.process_time() - cpu_began, traffic
    return Result(tokens / seconds, requests / steps, size / (2 * tokens), 1000 * cpu_seconds / steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffle-block", type=int, default=128)
    arguments = parser.parse_args()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder)) as variables:
        os.environ.update(variables)
        write_cache()
        with distant(variables["AWS_ENDPOINT_URL"]) as (url, traffic):
            os.environ["AWS_ENDPOINT_URL"] = url
            storage.filesystem(CACHE).clear_instance_cache()
            block = arguments.shuffle_block
            cases = [(None, 1, 8), (block, 1, 320), (block, 32, 32), (2 * block, 32, 48)]
            results = [measure(*case, traffic) for case in cases]
    print("| `shuffle_block` | Hosts | Tokens/s | Ratio | Requests a batch | Fetched / used | CPU ms a batch |")
    print("|---" * 7 + "|")
    for (size, hosts, _), (speed, requests, fetched, cpu) in zip(cases, results, strict=True):
        ratio = speed / results[0].tokens_per_second
        print(f"| {size} | {hosts} | {speed:,.0f} | {ratio:.1f} | {requests:.0f} | {fetched:.2f} | {cpu:.0f} |")


if __name__ == "__main__":
    main()
