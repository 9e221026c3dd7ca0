"""An exported detector behind HTTP. It needs `pip install fastapi uvicorn`.

DETECTOR=detector uvicorn --app-dir examples service:app --host 127.0.0.1
curl --data-binary @photo.jpg http://127.0.0.1:8000/score
"""

import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

import farfield
from farfield.errors import InputError

MOST_BYTES = int(os.environ.get("MOST_BYTES", "10000000"))

detector = farfield.load_detector(os.environ["DETECTOR"], trust_code=os.environ.get("TRUST_CODE") == "1")
app = FastAPI(title="farfield", description=detector.describe())


class Verdict(BaseModel):
    score: float
    p_value: float
    is_ood: bool
    nearest_class: str | None


@app.post("/score")
async def score(request: Request) -> Verdict:
    """The verdict on the image file that is the request's body."""
    content = await read_body(request)
    try:
        (verdict,) = await run_in_threadpool(detector.score, content)
    except InputError as error:
        raise HTTPException(422, str(error)) from None
    return Verdict.model_validate(verdict, from_attributes=True)


async def read_body(request: Request) -> bytes:
    """Count the bytes as they come, since a chunked upload states no length."""
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MOST_BYTES:
            raise HTTPException(413, f"An image may have at most {MOST_BYTES:,} bytes.")
    return bytes(content)
