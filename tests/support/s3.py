"""A real S3 server on loopback: SeaweedFS if `weed` is on the PATH, else moto's server."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KEY_ID = "dummy-key-id"
SECRET = "dummy/secret+key"
BUCKET = "corpora"


class S3:
    def __init__(self, port, pid, checks_keys):
        self.port = port
        self.pid = pid
        self.checks_keys = checks_keys

    def options(self, port=None, **more):
        """The `storage_options` for this server, or for a proxy of it."""
        return {
            "endpoint": f"http://127.0.0.1:{port or self.port}",
            "region": "us-east-1",
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET,
            **more,
        }

    def client(self, port=None):
        """Amazon's client, so that the code under test does not write what it reads."""
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port or self.port}",
            region_name="us-east-1",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(signature_version="s3v4", request_checksum_calculation="when_required"),
        )

    def put(self, objects, url=None):
        """Store {name: bytes or Path} under `url`, by default a new prefix, and return that."""
        url = url or f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"
        prefix, client = url.removeprefix(f"s3://{BUCKET}/"), self.client()

        def put_one(name):
            body = objects[name]
            body = body.read_bytes() if isinstance(body, Path) else body
            client.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=body)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put_one, objects))
        return url

    def upload(self, folder, url=None):
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        return self.put({str(path.relative_to(folder)): path for path in files}, url)


@contextlib.contextmanager
def s3_server(moto=False):
    weed = not moto and shutil.which("weed")
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        port, *others = _free_ports(8)
        in_python = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        command = _weed_command(weed, folder, port, others) if weed else in_python
        log = Path(folder, "log")
        with log.open("wb") as out:
            process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out)
        try:
            server = S3(port, process.pid, checks_keys=bool(weed))
            _wait_for(port, process, log)
            server.client().create_bucket(Bucket=BUCKET)
            server.put({"ready": b"yes"})
            yield server
        finally:
            process.kill()
            process.wait()
            for number in others:  # no flag moves these
                for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{number}.sock"):
                    path.unlink()


def _weed_command(weed, folder, port, others):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    Path(folder, "keys.json").write_text(json.dumps({"identities": [identity]}))
    parts = ["s3", "master", "volume", "filer"]
    flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    return [
        weed,
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-master.volumeSizeLimitMB=16384",
        "-volume.max=32",
        "-s3.port.iceberg=0",
        f"-dir={folder}",
        f"-s3.config={folder}/keys.json",
        f"-s3.localSocket={folder}/s3.sock",
        f"-filer.localSocket={folder}/filer.sock",
        *(f"-{flag}={number}" for flag, number in zip(flags, [port, *others], strict=True)),
    ]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def _wait_for(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
            try:
                link.request("GET", "/")
                link.getresponse()
                return
            except OSError:
                time.sleep(0.1)
    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-3000:]}")
