"""Bare WSGI apps for gunicorn. The variants are `local`, `gpupool` and, for the no-op model, `dirty`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from gunicorn.dirty import DirtyApp, get_dirty_client

from benchmarks.apps.setting import Setting


class NoOp(DirtyApp):
    def echo(self, text: str) -> str:
        return text


def minilm_app() -> WSGIApplication:
    from benchmarks.apps import embedding

    if Setting.current().variant == "gpupool":
        import gpupool

        session = gpupool.shared(devices="cpu").session(embedding.model_path())
    else:
        session = embedding.plain_session(1)  # a session with threads of its own would not survive the fork
    embedding.token_ids("Loads the tokenizer.")
    return partial(_serve, lambda text: embedding.reply(embedding.embed(session, [text])[0]))


def no_op_app() -> WSGIApplication:
    setting = Setting.current()
    if setting.variant == "dirty":
        return partial(_serve, lambda text: {"text": get_dirty_client().execute(f"{__name__}:NoOp", "echo", text)})
    if setting.variant == "gpupool":
        import gpupool

        model = gpupool.shared(processes=setting.workers, devices="cpu").load(NoOp)
    else:
        model = NoOp()
    return partial(_serve, lambda text: {"text": model.echo(text)})


def _serve(answer: Callable[[str], Any], environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    body = json.dumps(answer(json.loads(environ["wsgi.input"].read())["text"])).encode()
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
