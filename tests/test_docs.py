"""The manual: its examples run, its links lead somewhere, and what it names exists.

A Python block runs as a script, and must print what its `# prints` comments say. One that begins with a file's
name, such as `# app.py`, has a test of its own. One that follows `<!-- fragment -->` is only compiled.
"""

import ast
import re
import shlex
import sys

import pandas
import pytest

import gpupool
from tests.support import models
from tests.support.processes import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"(<!-- fragment -->\n)?```python\n(# \w+\.py\n)?(.*?)```", re.DOTALL)
DOUBLE = "double (float[rows, length] x) => (float[rows, length] y) { y = Add(x, x) }"


def examples():
    for page in PAGES:
        for number, (fragment, file, source) in enumerate(BLOCK.findall(page.read_text()), 1):
            if not file and (page.name, number) != ("README.md", 1):  # test_packaging.py runs that one
                yield pytest.param(source, bool(fragment), id=f"{page.stem}-{number}")


def module_and_command(page, name):
    """The block that begins with `name`, and the words of the first command after it."""
    found = re.search(rf"# {name}\n(.*?)```.*?```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return found[1], shlex.split(found[2])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def output_of(process):
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, err
    return out.splitlines()


@pytest.fixture
def model(scripts):
    (scripts.folder / "model.onnx").write_bytes(models.model_bytes(DOUBLE))


@pytest.mark.parametrize(("source", "is_fragment"), list(examples()))
def test_an_example_prints_what_it_says(scripts, model, source, is_fragment):
    if is_fragment:
        ast.parse(source)
    else:
        assert output_of(scripts.start(source)) == re.findall(r"# prints (.*)", source)


def test_the_web_app_answers(scripts, servers, model):
    source, (_, *options, app) = module_and_command("servers.md", "app.py")
    scripts.write("app.py", source)
    server = servers.gunicorn(*options, app=app)
    assert server.get("/predict", [[1, 2]]) == [[2, 4]]
    server.stop()
    servers.wait_until_nothing_is_left()


def test_the_job_command_writes_its_rows(scripts, model):
    source, command = module_and_command("jobs.md", "steps.py")
    scripts.write("steps.py", source)
    scripts.write("lines.txt", "a cat\nsleeps\n")
    output_of(scripts.popen([sys.executable, "-m", *command]))
    table = pandas.read_parquet(scripts.folder / "totals")
    assert dict(zip(table["key"], table["total"], strict=True)) == {"a cat": 8, "sleeps": 12}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_api_page_has_every_public_name():
    page = (DOCS / "api.md").read_text()
    assert not [name for name in gpupool.__all__ if not re.search(rf"`{name}[`(]", page)]


def test_the_architecture_page_names_real_files():
    names = re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    files = [path.as_posix() for path in (ROOT / "gpupool").rglob("*.py")]
    assert names and not [name for name in names if not any(file.endswith(f"/{name}") for file in files)]


def test_the_troubleshooting_page_quotes_real_messages():
    nodes = (node for path in (ROOT / "gpupool").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\0".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    own = (DOCS / "troubleshooting.md").read_text().partition("## Starting")[2]  # CUDA's messages come before
    pieces = [
        piece for text in re.findall(r"^\| `(.*?)` \|", own, re.MULTILINE) for piece in re.split(" … |`, `", text)
    ]
    assert pieces and not [piece for piece in pieces if piece not in strings]
