"""A search service with an embedder, a reranker and an index, which keeps answering queries while it indexes.

It shows `acall`, batching, a bulk map, `broadcast`, a readiness probe, metrics and load shedding.
It needs the `examples` and `prometheus` extras, and `pip install fastapi uvicorn`.

    uvicorn --app-dir examples --workers 2 retrieval_service:app
    curl 127.0.0.1:8000/reindex --json '["A cat sleeps on the sofa.", "Interest rates rose in May."]'
    curl '127.0.0.1:8000/search?q=kitten'
    curl 127.0.0.1:8000/metrics
"""

import logging
from typing import Annotated

import numpy as np
from fastapi import BackgroundTasks, Body, FastAPI, Query, Request, Response
from minilm import MODEL, pool_tokens, tokenize
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

import gpupool
from gpupool.prometheus import PoolCollector

CANDIDATES = 8
BATCHING = gpupool.Batching(pad={"input_ids": 0, "attention_mask": 0, "token_type_ids": 0})

logging.basicConfig(level=logging.INFO)
log = logging.getLogger("retrieval")


class Index:
    """The documents and their vectors. They live in the pool, so that all web workers search the same ones."""

    def __init__(self) -> None:
        self.documents: list[str] = []
        self.vectors = np.zeros((0, 384), np.float32)

    def replace(self, documents: list[str], vectors: NDArray[np.float32]) -> None:
        self.documents, self.vectors = documents, vectors
        log.info("the index now has %d documents", len(documents))

    def nearest(self, vector: NDArray[np.float32]) -> list[str]:
        return [self.documents[place] for place in np.argsort(-(self.vectors @ vector))[:CANDIDATES]]


class Reranker:
    """Scores a document by each query token's best match in it. A cross-encoder would fit here too."""

    def __init__(self) -> None:
        self.session = gpupool.InferenceSession(MODEL, batching=BATCHING)  # in a worker, the local session

    def rank(self, query: str, documents: list[str]) -> list[tuple[float, str]]:
        outputs = self.session.map([tokenize([text]) for text in (query, *documents)])
        asked, *found = (hidden[0] / np.linalg.norm(hidden[0], axis=1, keepdims=True) for (hidden,) in outputs)
        scores = [float((asked @ tokens.T).max(axis=1).mean()) for tokens in found]
        return sorted(zip(scores, documents, strict=True), reverse=True)


pool = gpupool.shared(timeout=60, queue_timeout=5)
embedder = pool.session(MODEL, batching=BATCHING, name="embedder")
reranker = pool.load(Reranker)
index = pool.load(Index)
pool.label(reranker, "reranker")
pool.label(index, "index")
REGISTRY.register(PoolCollector())

app = FastAPI()


@app.get("/search")
async def search(q: Annotated[str, Query(min_length=1, max_length=1000)]) -> list[dict[str, object]]:
    feed = tokenize([q])
    (hidden,) = await gpupool.acall(embedder.run, None, feed)
    candidates = await gpupool.acall(index.nearest, pool_tokens(feed, hidden)[0])
    return [{"score": score, "text": text} for score, text in await gpupool.acall(reranker.rank, q, candidates)]


def build_index(documents: list[str]) -> None:
    """The items of a map are bulk work, so queries go ahead of them."""
    feeds = [tokenize([text]) for text in documents]
    vectors = [pool_tokens(feed, hidden)[0] for feed, (hidden,) in zip(feeds, embedder.map(feeds), strict=True)]
    gpupool.broadcast(index.replace, documents, np.array(vectors))


@app.post("/reindex", status_code=202)
def reindex(documents: Annotated[list[str], Body(min_length=1)], tasks: BackgroundTasks) -> dict[str, int]:
    tasks.add_task(build_index, documents)
    return {"documents": len(documents)}


@app.get("/health")
def health(response: Response) -> dict[str, bool]:
    is_ready = pool.ready()
    response.status_code = 200 if is_ready else 503
    return {"ready": is_ready}


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@app.exception_handler(gpupool.Overloaded)
def shed_load(request: Request, error: gpupool.Overloaded) -> Response:
    return Response(str(error), status_code=503, headers={"Retry-After": "1"})
