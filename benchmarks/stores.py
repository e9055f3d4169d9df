"""Write a model to S3 and read it back over a throttled link, beside other clients with the raw file.

The store is MinIO on loopback. A relay before it holds all connections together to one rate in each
direction, and delays every byte.
"""

import argparse
import asyncio
import filecmp
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import boto3
import obstore
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

BUCKET, CONNECTIONS = "models", 24


class Direction:
    """One way along the link."""

    def __init__(self, rate: float, delay: float) -> None:
        self.rate, self.delay, self.free_at = rate, delay, 0.0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(16)

        async def take() -> None:
            with suppress(ConnectionError):
                while piece := await reader.read(1 << 18):
                    self.free_at = max(self.free_at, time.monotonic()) + len(piece) / self.rate
                    await in_flight.put((self.free_at + self.delay, piece))
            await in_flight.put((0, b""))

        taking = asyncio.create_task(take())
        with suppress(ConnectionError):
            while (item := await in_flight.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
                await writer.drain()
        taking.cancel()
        writer.close()


def relay(listener: socket.socket, port: int, rate: float, round_trip: float) -> None:
    up, down = Direction(rate, round_trip / 2), Direction(rate, round_trip / 2)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=1 << 18)
        await asyncio.gather(up.carry(reader, requests), down.carry(answers, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener, limit=1 << 18)).serve_forever()

    asyncio.run(serve())


def write_model(path: Path, sample: Path, size: int) -> None:
    """The sample, repeated with an odd period, so that no two chunks are equal."""
    period = sample.read_bytes()[:-2]
    entry = {"dtype": "BF16", "shape": [size // 8192, 4096], "data_offsets": [0, size]}
    header = json.dumps({"weight": entry}).encode().ljust(120)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for start in range(0, size, len(period)):
            file.write(period[: size - start])


class Client(NamedTuple):
    write: Callable[[], object]
    read: Callable[[], object]


def clients(program: str, url: str, model: Path, copy: Path) -> dict[str, Client]:
    def command(*words: object) -> Callable[[], object]:
        return lambda: subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)

    raw, packed = f"s3://{BUCKET}/raw", f"s3://{BUCKET}/packed.wpk"
    s5cmd = ("s5cmd", "--endpoint-url", url, "cp", "--concurrency", CONNECTIONS, "--part-size", 8)
    boto = boto3.client("s3", config=Config(max_pool_connections=CONNECTIONS))
    boto.create_bucket(Bucket=BUCKET)
    transfer = TransferConfig(max_concurrency=CONNECTIONS)
    store = obstore.store.S3Store(BUCKET, endpoint=url, client_options={"allow_http": True})

    def read_with_obstore() -> None:
        with open(copy, "wb") as file:
            file.writelines(obstore.get(store, "raw").stream())

    return {
        "weightpack": Client(
            command(program, "compress", "-qf", model, "-o", packed),
            command(program, "decompress", "-q", packed, "-o", copy),
        ),
        "s5cmd": Client(command(*s5cmd, model, raw), command(*s5cmd, raw, copy)),
        "boto3": Client(
            lambda: boto.upload_file(model, BUCKET, "raw", Config=transfer),
            lambda: boto.download_file(BUCKET, "raw", copy, Config=transfer),
        ),
        "obstore": Client(lambda: obstore.put(store, "raw", model), read_with_obstore),
    }


def compare(program: str, url: str, model: Path, repeats: int) -> None:
    copy = model.with_name("copy.safetensors")
    all_clients = clients(program, url, model, copy)
    rates: dict[str, dict[str, list[float]]] = {
        way: {name: [] for name in all_clients} for way in Client._fields
    }
    for _ in range(repeats):
        for name, client in all_clients.items():
            for way, work in client._asdict().items():
                started = time.perf_counter()
                work()
                rates[way][name].append(model.stat().st_size / (time.perf_counter() - started) / 1e6)
            if not filecmp.cmp(model, copy, shallow=False):
                raise RuntimeError(f"what {name} read back differs")
            copy.unlink()
    for way, by_client in rates.items():
        medians = {name: statistics.median(found) for name, found in by_client.items()}
        figures = ", ".join(f"{name} {rate:.1f}" for name, rate in medians.items())
        ours = medians.pop("weightpack")
        print(f"{way}, MB/s of weights: {figures}; {ours / max(medians.values()):.2f} times the fastest peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the weightpack command")
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights")
    parser.add_argument("folder", type=Path, help="where to write; it is left as it was")
    parser.add_argument("--gib", type=float, default=1, help="the size of the weights")
    parser.add_argument("--rate", type=float, default=125, help="the link's MB/s")
    parser.add_argument("--round-trip", type=float, default=20, help="its milliseconds")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID="tester", AWS_SECRET_ACCESS_KEY="benchmark")
    os.environ.update(MINIO_ROOT_USER="tester", MINIO_ROOT_PASSWORD="benchmark", MINIO_UPDATE="off")
    os.environ.update(MINIO_BROWSER="off", MINIO_API_DELETE_CLEANUP_INTERVAL="5s")
    link = (listener, port, arguments.rate * 1e6, arguments.round_trip / 1e3)
    multiprocessing.Process(target=relay, args=link, daemon=True).start()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        model = Path(folder, "model.safetensors").absolute()
        write_model(model, arguments.sample, int(arguments.gib * 1024) << 20)
        server = [
            "minio",
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{port}",
            "--certs-dir",
            "certs",
            "data",
        ]
        with subprocess.Popen(server, cwd=folder, stdout=subprocess.DEVNULL) as minio:
            try:
                ready = ["curl", "-fs", "--retry", "30", "--retry-all-errors", "--retry-delay", "1"]
                subprocess.run([*ready, f"http://127.0.0.1:{port}/minio/health/cluster"], check=True)
                compare(arguments.program, url, model, arguments.repeats)
            finally:
                minio.kill()


if __name__ == "__main__":
    main()
