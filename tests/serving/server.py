"""Runs a real Triton server on the loopback address, and sends it requests.

NVIDIA's PyTriton wheel holds `tritonserver` and its Python back end. The wheel pins NumPy 1, so it is unpacked into the
cache and not installed. `TRT_PIPELINE_TRITON` names a folder where it is already unpacked.
"""

import contextlib
import functools
import http.client
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.base.files import cache_dir
from pipeline.serving.triton_config import triton_type

WHEEL, VERSION = "nvidia-pytriton", "0.7.0"
HOST = "127.0.0.1"
PATIENCE = 300
"""The seconds after which a server is taken to have hung."""
_DTYPES = {triton_type(name): numpy_dtype(name) for name in DTYPES}


class Unavailable(Exception):
    """This machine cannot run the server."""


class Refused(Exception):
    """The server did not start, or answered a request with an error."""


@functools.cache
def unpacked_wheel():
    if given := os.environ.get("TRT_PIPELINE_TRITON"):
        return Path(given).absolute()
    folder = cache_dir("triton") / f"{WHEEL}-{VERSION}"
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        if folder.exists():
            return folder
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", "--dest", draft]
        command = [sys.executable, "-m", "pip", "download", *options, f"{WHEEL}=={VERSION}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(
                f"pip cannot download {WHEEL} {VERSION}, and TRT_PIPELINE_TRITON names no unpacked copy: "
                + done.stderr.strip().rpartition("\n")[2]
            )
        with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
            for entry in wheel.infolist():
                path = Path(wheel.extract(entry, Path(draft, "unpacked")))
                path.chmod(0o755)  # ZipFile drops the modes
        Path(draft, "unpacked").rename(folder)
    return folder


def _installation(folder):
    """Lays out a back end for this Python in `folder`, and returns the environment in which `tritonserver` runs it."""
    wheel, version = unpacked_wheel(), sysconfig.get_python_version()
    triton = wheel / "pytriton/tritonserver"
    shutil.copytree(triton / "backends/python", folder / "python")
    if not (stub := triton / "python_backend_stubs" / version / "triton_python_backend_stub").exists():
        raise Unavailable(f"{WHEEL} {VERSION} has no back end for Python {version}")
    shutil.copy(stub, folder / "python")

    def before(variable, *folders):
        return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}

    # The stub embeds libpython, and takes its packages from the environment of the `python3` on PATH.
    return (
        os.environ
        | before("PATH", triton / "bin", Path(sys.executable).parent)
        | before("LD_LIBRARY_PATH", wheel / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR"))
    )


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@dataclass(frozen=True)
class Server:
    http_port: int
    grpc_port: int

    def _request(self, path, body=None, headers=None):
        """Returns the reply's JSON, and the bytes that follow it."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self.http_port, timeout=PATIENCE)) as connection:
            connection.request("POST" if body else "GET", f"/v2/{path}", body, headers or {})
            reply = connection.getresponse()
            content = reply.read()
        if reply.status != 200:
            raise Refused(f"{reply.status}: {content.decode()}")
        end = int(reply.getheader("Inference-Header-Content-Length", len(content)))
        return json.loads(content[:end] or "{}"), content[end:]

    def ready(self):
        try:
            self._request("health/ready")
        except (OSError, Refused):
            return False
        return True

    def batch_sizes(self, model):
        """Returns the sizes of the batches that the model has run. Triton counts a batch only after its replies."""
        for _ in range(10 * PATIENCE):
            if batches := self._request(f"models/{model}/stats")[0]["model_stats"][0]["batch_stats"]:
                break
            time.sleep(0.1)
        return {batch["batch_size"] for batch in batches}

    def http(self, model, inputs):
        """Infers with Triton's binary tensor extension, as its JSON has no 16-bit floats."""
        described = [
            {
                "name": name,
                "shape": array.shape,
                "datatype": triton_type(array.dtype.name),
                "parameters": {"binary_data_size": array.nbytes},
            }
            for name, array in inputs.items()
        ]
        header = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join([header, *(array.tobytes() for array in inputs.values())])
        reply, data = self._request(f"models/{model}/infer", body, {"Inference-Header-Content-Length": len(header)})
        outputs = {}
        for tensor in reply["outputs"]:
            size, dtype = tensor["parameters"]["binary_data_size"], _DTYPES[tensor["datatype"]]
            assert size == math.prod(tensor["shape"]) * dtype.itemsize, f"the data does not fill {tensor}"
            outputs[tensor["name"]], data = np.frombuffer(data[:size], dtype).reshape(tensor["shape"]), data[size:]
        return outputs

    def grpc(self, model, inputs):
        """Infers with NVIDIA's own client."""
        from tritonclient import grpc

        tensors = [
            grpc.InferInput(name, array.shape, triton_type(array.dtype.name)).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]
        with grpc.InferenceServerClient(f"{HOST}:{self.grpc_port}") as client:
            try:
                reply = client.infer(model, tensors, client_timeout=PATIENCE)
            except grpc.InferenceServerException as error:
                raise Refused(f"{error.status()}: {error.message()}") from None
        return {tensor.name: reply.as_numpy(tensor.name) for tensor in reply.get_response().outputs}


@contextlib.contextmanager
def serving(repository):
    """Starts the repository's own `serve.sh`, and yields the server once every model is ready."""
    with tempfile.TemporaryDirectory() as name:
        folder, server = Path(name), Server(*_free_ports(2))
        environment = _installation(folder)
        command = [repository / "serve.sh", f"--backend-directory={folder}", "--allow-metrics=false"]
        command += [f"--http-address={HOST}", f"--http-port={server.http_port}"]
        command += [f"--grpc-address={HOST}", f"--grpc-port={server.grpc_port}"]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + PATIENCE
            while not server.ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Refused(f"the server did not start:\n{(folder / 'log').read_text(errors='replace')}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()  # so that it removes its shared memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
