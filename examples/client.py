"""Runs the batch example from Python. It needs GARDU_URL and GARDU_API_KEY, or `gardu login`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from gardu import Client, format_idr, load_spec

folder = Path(__file__).parent / "batch"
with Client() as client, TemporaryDirectory() as results:
    spec = load_spec(folder / "job.yaml", code=client.upload_code(folder).id)
    print("At most", format_idr(client.estimate(spec).max_cost_idr))
    job = client.wait(client.submit(spec).id)
    estimates = [float(file.read_text()) for file in client.download(job.id, results)]
    print(f"pi is about {sum(estimates) / len(estimates):.2f}")
    print(job.state, "for", format_idr(job.cost_idr))
