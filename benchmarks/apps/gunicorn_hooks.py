"""Tells the benchmark when each web worker has loaded its app."""

READY = "web worker is ready"


def post_worker_init(worker: object) -> None:
    print(READY, flush=True)
