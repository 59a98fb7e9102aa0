"""Embeds sentences over HTTP. However many web workers there are, the model is loaded once for each GPU.

It needs the `examples` extra, and `pip install flask gunicorn`.

    gunicorn --chdir examples --workers 4 --bind 127.0.0.1:8000 embedding_service:app
    curl 127.0.0.1:8000/embed --json '{"text": "A cat sleeps."}'
"""

from flask import Flask, abort, request
from minilm import MODEL, pool_tokens, tokenize

import gpupool

app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 1 << 20

session = gpupool.InferenceSession(MODEL)  # was onnxruntime.InferenceSession


@app.post("/embed")
def embed() -> dict[str, list[float]]:
    body = request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get("text"), str):
        abort(400, 'Send JSON such as {"text": "A cat sleeps."}')
    feed = tokenize([body["text"]])
    (hidden,) = session.run(None, feed)
    return {"embedding": pool_tokens(feed, hidden)[0].tolist()}
