"""Fine-tunes a small model, deploys the result, and asks it a question with OpenAI's client.

Needs GARDU_URL and GARDU_API_KEY, and `pip install openai`.
"""

import os
import sys
from pathlib import Path

from openai import OpenAI

import gardu

TUNING = Path(__file__).parents[1] / "finetune"

with gardu.Client() as client:
    spec = gardu.load_spec(TUNING / "job.yaml", code=client.upload_code(TUNING).id)
    job = client.wait(client.submit(spec).id)
    if job.state != "succeeded":
        sys.exit(f"{job.id} {job.state}: {job.reason.message}")

    client.endpoints.create({"name": "parcels", "model": job.id})
    try:
        # The request waits for the replica to start.
        api = OpenAI(base_url=client.endpoints.base_url, api_key=os.environ["GARDU_API_KEY"])
        asked = [
            {"role": "user", "content": sys.argv[1] if sys.argv[1:] else "Where is my parcel?"}
        ]
        answer = api.chat.completions.create(
            model="parcels", messages=asked, max_tokens=24, temperature=0
        )
        print(answer.choices[0].message.content)
    finally:
        client.endpoints.delete("parcels")
