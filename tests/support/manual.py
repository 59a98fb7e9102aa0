"""Finds the manual's examples, and runs them as a reader would: each as it is written, in an empty folder."""

import re
import shlex

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [source for found, source in _BLOCK.findall(page.read_text()) if found == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def promised_output(source):
    return re.findall(r"# prints (.*)", source)


def start_commands(scripts, commands, gpupool_command, **options):
    """Starts a block of shell commands, in which `gpupool` means the words of `gpupool_command`."""
    alias = f'gpupool() {{ {shlex.join(map(str, gpupool_command))} "$@"; }}'
    return scripts.popen(["bash", "-ec", f"{alias}\n{commands}"], **options)


def output_of(process):
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, err
    return out.splitlines()
