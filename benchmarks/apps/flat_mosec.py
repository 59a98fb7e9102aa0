"""The SIMULATED model of flat_asgi.py through mosec, which reads --address and --port itself."""

import time
from typing import Any

import mosec

from benchmarks.apps.setting import FLAT_BATCH, FLAT_SECONDS, Setting


class Flat(mosec.Worker):
    def forward(self, data: Any) -> Any:
        time.sleep(FLAT_SECONDS)
        return data


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Flat, 1, FLAT_BATCH, Setting.current().wait_ms, route="/echo")
    server.run()
