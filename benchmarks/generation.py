"""Tokens a second for many users' generations, streamed over HTTP, beside LitServe. No GPU is used.

The model `gpt2` is distilgpt2 on the CPU. The model `flat` is SIMULATED: any step takes 10 ms.
"""

import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Sequence

from benchmarks import common
from benchmarks.apps.decoders import flat_token, load_decoder
from benchmarks.apps.setting import Setting
from benchmarks.servers import HOST, Server, Traffic, serve, take_turns
from benchmarks.serving import COMMANDS

ASGI = COMMANDS["gpupool"].replace("apps.asgi", "apps.generation_asgi").split()
LITSERVE = COMMANDS["LitServe"].replace("litserve_server", "generation_litserve").split()
PROMPTS = [
    "The best thing about a small kitchen is",
    "Once upon a time",
    "When the train finally reached the coast, the passengers",
    "In a report published on Monday, scientists said that",
]
SHORTEST, LONGEST = 4, 40
MEAN_PAUSE = 0.05
TOKEN = re.compile(rb"t(\d+)\n")

Text = tuple[list[int], list[int]]  # a prompt, and the tokens that follow it


def plain_texts(model: str) -> list[Text]:
    """Continues each prompt in a plain loop."""
    if model == "flat":
        histories = [list(prompt.encode()[::5]) for prompt in PROMPTS]
        for history in histories * LONGEST:
            history.append(flat_token(history))
        return [(history[:-LONGEST], history[-LONGEST:]) for history in histories]
    from gpt2 import REPOSITORY
    from tokenizing import load_tokenizer

    decoder, texts = load_decoder(model, Setting().threads), []
    tokenizer = load_tokenizer(REPOSITORY)
    for prompt in [tokenizer.encode(text).ids for text in PROMPTS]:
        tokens = [decoder.step(("user", 0, prompt))]
        while len(tokens) < LONGEST:
            tokens.append(decoder.step(("user", len(prompt) + len(tokens) - 1, tokens[-1:])))
        texts.append((prompt, tokens))
    return texts


def request_for(text: Text, count: int) -> bytes:
    return json.dumps({"prompt": text[0], "count": count}).encode()


async def keep_asking(port: int, texts: list[Text], draw: random.Random, start: float, arrivals: list[float]) -> None:
    """Is one user until it is cancelled, and notes when each token arrives."""
    await asyncio.sleep(draw.uniform(0, start))
    while True:
        text, count = draw.choice(texts), draw.randint(SHORTEST, LONGEST)
        body = request_for(text, count)
        head = (
            f"POST /generate HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            writer.write(f"{head}\r\n\r\n".encode() + body)
            for expected in text[1][:count]:
                while not (found := TOKEN.fullmatch(line := await reader.readline())):
                    if not line:
                        raise AssertionError("a stream ended early")
                if int(found[1]) != expected:
                    raise AssertionError(f"a user got the token {int(found[1])}, not {expected}")
                arrivals.append(time.perf_counter())
        finally:
            writer.close()
        await asyncio.sleep(draw.expovariate(1 / MEAN_PAUSE))


async def tokens_a_second(port: int, texts: list[Text], users: int, seconds: float) -> float:
    """Users arrive in the first sixth of the time, and the first third is not counted."""
    arrivals: list[float] = []
    counted_from = time.perf_counter() + seconds / 3
    draws = map(random.Random, range(users))  # every server gets the same users
    tasks = [asyncio.create_task(keep_asking(port, texts, draw, seconds / 6, arrivals)) for draw in draws]
    failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in failed:
        task.result()
    return sum(moment >= counted_from for moment in arrivals) / (time.perf_counter() - counted_from)


def compare(model: str, workers: int, users: Sequence[int], waits: Sequence[int], seconds: float, rounds: int) -> None:
    texts = common.in_child(plain_texts, model)

    def check(position: int, reply: bytes) -> None:
        if list(map(int, TOKEN.findall(reply))) != texts[position][1][:SHORTEST]:
            raise AssertionError(f"request {position} got {reply!r}")

    def rates(server: Server) -> list[float]:
        found = []
        for count in users:
            found.append(asyncio.run(tokens_a_second(server.port, texts, count, seconds)))
            server.ask()  # which waits out what those users have left
        return found

    traffic = Traffic([request_for(text, SHORTEST) for text in texts], check, "/generate")
    contenders = {
        "gpupool": (ASGI, "", 0),
        "threads": (ASGI, "threads", 0),
        "continuous": (LITSERVE, "continuous zmq", 0),
    }
    contenders |= {f"wait {wait} ms": (LITSERVE, "zmq", wait) for wait in waits}
    servers = {
        name: serve(command, Setting(variant, workers, wait_ms=wait, decoder=model), traffic)
        for name, (command, variant, wait) in contenders.items()
    }
    trials, rows = take_turns(servers, rates, rounds), []
    for place, count in enumerate(users):
        rate = {name: statistics.median(trial[place] for trial in each) for name, each in trials.items()}
        best = max((name for name in rate if name.startswith("wait")), key=rate.__getitem__)
        others = [
            f"{rate[name]:,.0f} ({rate['gpupool'] / rate[name]:.2f}x)" for name in ("threads", best, "continuous")
        ]
        rows.append([workers, count, f"{rate['gpupool']:,.0f}", others[0], f"{others[1]}, {best}", others[2]])
    title = "Workers (simulated step)" if model == "flat" else "Workers (distilgpt2, CPU)"
    peers = ["A thread for each user", "LitServe, batched streaming", "LitServe, continuous loop"]
    common.print_table([title, "Users", "gpupool", *peers], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=["flat", "gpt2"], default=["flat", "gpt2"], help="to run")
    parser.add_argument("--workers", type=int, nargs="+", default=[1], help="of each server")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 32], help="at once")
    parser.add_argument("--waits", type=int, nargs="+", default=[0, 30], help="for LitServe, in milliseconds")
    parser.add_argument("--seconds", type=float, default=4.5, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=1, help="trials of each load")
    args = parser.parse_args(argv)
    for model in args.models:
        for workers in args.workers:
            compare(model, workers, args.users, args.waits, args.seconds, args.rounds)
    common.print_hardware("onnxruntime", "uvicorn", "litserve")


if __name__ == "__main__":
    main()
