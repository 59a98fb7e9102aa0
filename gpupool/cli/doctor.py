"""`gpupool doctor`. Everything that touches the driver or ONNX Runtime runs in a pool's workers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import click

from gpupool.client.functions import pinned
from gpupool.client.pool import Pool
from gpupool.description import Finding
from gpupool.errors import GpuPoolError, StartupError
from gpupool.model.files import locate_model
from gpupool.protocol.host import usable_cores

_PATIENCE = 600  # seconds for any one check


@click.command(short_help="Check the driver, the GPUs, ONNX Runtime and a model.")
@click.argument("model", required=False)
@click.option(
    "--provider",
    metavar="NAME",
    help="The execution provider to check, such as TensorrtExecutionProvider.  [default: CUDA, given a GPU]",
)
def doctor(model: str | None, provider: str | None) -> None:
    """Check the NVIDIA driver, the GPUs and ONNX Runtime, and say how to mend what is wrong.

    With MODEL, which is an ONNX file or hf://owner/repo/file, also load it and show which nodes would run on the CPU.

    The exit status is 1 if there is a problem.
    """
    has_problem = False
    for finding in _findings(model, provider):
        if finding.fix is None:
            click.echo(click.style("ok      ", fg="green") + finding.text)
        else:
            label, colour = ("PROBLEM ", "red") if finding.is_fatal else ("note    ", "yellow")
            click.echo(f"{click.style(label, fg=colour)}{finding.text}\n        Fix: {finding.fix}")
            has_problem |= finding.is_fatal
    raise SystemExit(int(has_problem))


def _findings(model: str | None, provider: str | None) -> Iterator[Finding]:
    yield Finding(f"This process may use {usable_cores()} of the machine's {os.cpu_count()} cores.")
    try:
        pool = Pool(devices="cuda", timeout=_PATIENCE)
    except StartupError:
        try:  # on a machine with no GPU, this pool runs on the CPU
            pool = Pool(1, timeout=_PATIENCE)
        except StartupError as error:  # there is a driver, but it does not work
            yield Finding(str(error), "After a driver update, reboot. In a container, start it again with --gpus all.")
            pool = Pool(1, devices="cpu", timeout=_PATIENCE)
    with pool, ExitStack() as pins:
        examiner = pool.load("gpupool.worker.onnx.doctor:Doctor")
        each_worker = [pins.enter_context(pinned(examiner)) for _ in pool.stats().workers]
        try:
            yield from (worker.device() for worker in each_worker)
            # GPUs may differ in what they can run, so ask each worker, and drop repeated findings.
            findings = dict.fromkeys(each for worker in each_worker for each in worker.runtime(provider))
            yield from findings
            if model is not None:
                has_problem = any(each.fix and each.is_fatal for each in findings)
                yield from _model_findings(examiner, model, provider, has_problem)
        except GpuPoolError as error:
            yield Finding(f"A check crashed: {error}", "Reinstall ONNX Runtime, and check `nvidia-smi`.")


def _model_findings(examiner: Any, model: str, provider: str | None, has_problem: bool) -> list[Finding]:
    try:
        return list(examiner.model(locate_model(model), provider))
    except (GpuPoolError, OSError, ValueError) as error:
        fix = "Mend the problems above first." if has_problem else "Check the path, and that the file is whole."
        return [Finding(f"The model did not load: {str(error).splitlines()[0]}", fix)]
