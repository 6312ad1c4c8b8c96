"""`gardu demo`: starts the embedded platform, and uses it as a customer would, over REST."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from gardu import Client, GarduError, JobSpec, format_idr
from gardu.models import Job
from gardu.protocol.agent import CPU_TYPE

# The demo must never run on a real installation's database or folder.
_OWN_SETTINGS = ("GARDU_DATABASE_URL", "GARDU_REDIS_URL", "GARDU_DATA_DIR")


def run_demo() -> None:
    began = time.monotonic()
    scratch = Path(tempfile.mkdtemp(prefix="gardu-demo-"))  # Kept, for the dashboard.
    _heading("Starting the embedded platform with two nodes")
    with _platform(scratch) as client:
        before_idr = client.wallet().balance_idr
        job = _train(client, scratch / "code")
        _print_bill(job, before_idr, client.wallet().balance_idr)
    _heading(
        f"Done in {time.monotonic() - began:.0f} s. To see this job and its bill in the dashboard,"
    )
    print("    run this, and open the link that it prints:")
    program = Path(sys.executable).with_name("gardu")
    command = [str(program)] if program.exists() else [sys.executable, "-m", "gardu"]
    print(f"    {shlex.join([*command, 'up', '--nodes=2', f'--data-dir={scratch}/data'])}")


def _heading(text: str) -> None:
    print(f"==> {text}", flush=True)


@contextmanager
def _platform(scratch: Path) -> Iterator[Client]:
    data_dir, log_file = scratch / "data", scratch / "platform.log"
    command = [sys.executable, "-P", "-m", "gardu", "up"]
    command += [f"--data-dir={data_dir}", "--port=0", "--nodes=2"]
    env = {name: value for name, value in os.environ.items() if name not in _OWN_SETTINGS}
    with log_file.open("wb") as log, subprocess.Popen(command, env=env, stderr=log) as process:
        try:
            while not (data_dir / "credentials.json").exists():
                if process.poll() is not None:
                    raise GarduError(f"the platform did not start:\n{log_file.read_text()}")
                time.sleep(0.05)
            credentials = json.loads((data_dir / "credentials.json").read_text())
            with Client(credentials["url"], credentials["admin_key"]) as operator:
                for node in operator.admin.nodes():
                    if node.state == "cordoned":  # The job would wait for it for ever.
                        raise GarduError(f"the node {node.name} is out of service: {node.reason}")
            with Client(credentials["url"], credentials["demo_key"]) as client:
                yield client
        finally:
            process.terminate()


def _train(client: Client, folder: Path) -> Job:
    folder.mkdir()
    (folder / "train.py").write_bytes((files("gardu.train") / "_demo.py").read_bytes())
    spec = JobSpec(
        name="demo",
        command="torchrun train.py",
        nodes=2,
        max_runtime=300,
        code=client.upload_code(folder).id,
    )
    price = client.estimate(spec)
    if price.gpu_type == CPU_TYPE:
        _heading("This machine has fewer than two GPUs, so the nodes offer cpu slots")
    _heading(
        f"Estimate: {price.gpus} × {price.gpu_type} at {format_idr(price.price_idr_per_hour)} an "
        f"hour, at most {format_idr(price.max_cost_idr or 0)}"
    )
    job = client.submit(spec)
    _heading(f"POST {client.url}/v1/jobs made {job.id}: PyTorch DDP under torchrun on both nodes")
    for text in client.logs(job.id, follow=True):
        print(text, end="", flush=True)
    job = client.job(job.id)
    if job.state != "succeeded":
        raise GarduError(f"the job {job.state}: {job.reason and job.reason.message}")
    return job


def _print_bill(job: Job, before_idr: int, after_idr: int) -> None:
    _heading(f"The job succeeded on {' and '.join(job.attempts[-1].nodes)}")
    formula = f"floor({job.gpu_seconds} × {job.price_idr_per_gpu_hour} / 3600)"
    used = f"{job.gpu_seconds} GPU-seconds of {job.gpu_type}"
    print(f"    GPU-hours      {job.gpu_seconds / 3600:.6f} ({used})")
    print(f"    Price          {format_idr(job.price_idr_per_gpu_hour)} a GPU-hour")
    print(f"    Charge         {format_idr(job.cost_idr)} = {formula}")
    print(f"    Wallet before  {format_idr(before_idr)} (demo credit)")
    print(f"    Wallet after   {format_idr(after_idr)}")
