"""The manual: its examples run, its links lead somewhere, and what it names exists.

A Python block runs as a script in an empty folder, and must print what its `# prints` comments say. One that begins
with a file's name, such as `# app.py`, has a test of its own. test_packaging.py runs the README's examples.
"""

import ast
import re
import shlex
import sys
from importlib.util import find_spec

import pytest

import gpupool
from tests.support.manual import blocks, output_of, promised_output, prose, start_commands
from tests.support.processes import ROOT

DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *MANUAL]
COMMAND = [sys.executable, "-m", "gpupool"]
# What the `cpu` and `gpu` extras bring. A page must name any other package that its examples import.
ALWAYS_INSTALLED = {"gpupool", "huggingface_hub", "numpy", "onnx", "onnxruntime", *sys.stdlib_module_names}


def examples():
    for page in MANUAL:
        for number, source in enumerate(blocks(page, "python"), 1):
            if not re.match(r"# \w+\.py\n", source):
                yield pytest.param(source, id="-".join([page.stem, str(number), *further_packages(source)]))


def further_packages(source):
    return sorted(set(re.findall(r"^ *(?:import|from) (\w+)", source, re.MULTILINE)) - ALWAYS_INSTALLED)


def block_with(page, language, text):
    (source,) = [source for source in blocks(DOCS / page, language) if text in source]
    return source


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("source", list(examples()))
def test_an_example_prints_what_it_says(scripts, source):
    if "torch" in further_packages(source) and not find_spec("torch"):
        pytest.skip("PyTorch is too large for the `dev` extra, and .ci/run installs it apart")
    assert output_of(scripts.start(source)) == promised_output(source)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_the_packages_that_its_examples_import(page):
    needs = " ".join(re.findall(r"(?:`pip install |which installs `)([^`]+)`", prose(page)))
    assert not [name for source in blocks(page, "python") for name in further_packages(source) if name not in needs]


def test_the_web_app_answers(scripts, servers):
    scripts.write("app.py", block_with("servers.md", "python", "# app.py"))
    _, *options, app = shlex.split(block_with("servers.md", "sh", "gunicorn"))
    server = servers.gunicorn(*options, app=app)
    assert len(server.get("/embed", [101, 7592, 102])) == 384
    server.stop()
    servers.wait_until_nothing_is_left()


def test_the_job_command_writes_embeddings_that_the_query_can_search(scripts):
    import duckdb

    scripts.write("steps.py", block_with("jobs.md", "python", "# steps.py"))
    output_of(start_commands(scripts, block_with("jobs.md", "sh", "gpupool run hf:"), COMMAND))
    with duckdb.connect() as database:
        database.register("vectors", gpupool.read_job(scripts.folder / "vectors"))
        nearest = database.sql(block_with("jobs.md", "sql", "SELECT")).fetchall()
    assert nearest == [("A cat sleeps.",), ("Interest rates rose in May.",)]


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
    own = (DOCS / "troubleshooting.md").read_text().partition("## From gpupool")[2]  # CUDA's messages come before
    quotes = re.findall(r"^\| `(.*?)` \|", own, re.MULTILINE)
    assert quotes and not [quote for quote in quotes if quote not in strings]
