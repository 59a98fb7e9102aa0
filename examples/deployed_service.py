"""Embeds sentences for a web server and for Celery, with one copy of the model. container/ has its image and manifest.

It needs the `examples` and `prometheus` extras, and `pip install flask gunicorn celery[redis]`.

    cd examples
    PROMETHEUS_MULTIPROC_DIR=$(mktemp -d) container/start
    curl 127.0.0.1:8000/embed --json '{"text": "A cat sleeps."}'
"""

from celery import Celery
from flask import Flask, Response, abort, request
from minilm import MODEL, pool_tokens, tokenize
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

import gpupool
from gpupool.prometheus import PoolCollector

# The name lets two programs share the pool. The limits keep a call within gunicorn's 30 seconds to shut down.
pool = gpupool.shared("embeddings", queue_timeout=5, timeout=10)
session = pool.session(MODEL, name="embedder")

web = Flask(__name__)
web.config["MAX_CONTENT_LENGTH"] = 1 << 20
tasks = Celery()  # it reads CELERY_BROKER_URL and CELERY_RESULT_BACKEND

embedded = Counter("sentences_embedded", "Sentences embedded", ["source"], registry=None)
registry = CollectorRegistry()
MultiProcessCollector(registry)  # the counter above, summed over all processes
registry.register(PoolCollector())


def embed(text: str, source: str) -> list[float]:
    feed = tokenize([text])
    (hidden,) = session.run(None, feed)
    embedded.labels(source).inc()
    return pool_tokens(feed, hidden)[0].tolist()


@tasks.task(name="embed", autoretry_for=(gpupool.Overloaded, gpupool.PoolBroken), retry_backoff=True)
def embed_for_queue(text: str) -> list[float]:
    return embed(text, "celery")


@web.post("/embed")
def embed_for_web() -> dict[str, list[float]]:
    body = request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get("text"), str):
        abort(400, 'Send JSON such as {"text": "A cat sleeps."}')
    return {"embedding": embed(body["text"], "web")}


@web.get("/ready")
def ready() -> tuple[dict[str, bool], int]:
    is_ready = pool.ready()
    return {"ready": is_ready}, 200 if is_ready else 503


@web.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)


@web.errorhandler(gpupool.Overloaded)
def shed_load(error: gpupool.Overloaded) -> Response:
    return Response(str(error), status=503, headers={"Retry-After": "1"}, mimetype="text/plain")
