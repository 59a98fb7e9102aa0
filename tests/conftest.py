import gc
import os
import shutil
import signal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import psutil
import pytest

import gpupool
from tests.emulator import Emulator, build
from tests.support.processes import ROOT, Scripts, descriptors, is_alive, wait_until
from tests.support.servers import Servers

# A shell starts a background job with SIGINT ignored, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_UNTIMED = hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
hypothesis.settings.register_profile("seeded", _UNTIMED, derandomize=True, database=None)
hypothesis.settings.register_profile("exploring", _UNTIMED, derandomize=False, max_examples=2000, print_blob=True)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-if-all-skip", action="store_true", help="fail unless at least one test has passed")


def pytest_sessionfinish(session):
    is_xdist_worker = hasattr(session.config, "workerinput")
    if session.config.getoption("--fail-if-all-skip") and not is_xdist_worker:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if session.exitstatus == pytest.ExitCode.OK and not reporter.stats.get("passed"):
            reporter.write_line("\nEvery test was skipped, so nothing was checked.", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_collection_modifyitems(items):
    if build.cuda_provider() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip("this needs the onnxruntime-gpu wheel, as scripts/test-cuda sets up"))


def _check_for_leaks(count_descriptors):
    me = psutil.Process()
    children, before = set(me.children()), descriptors()
    yield

    def leaks():
        found = [child for child in me.children() if child not in children and is_alive(child.pid)]
        found += list((descriptors() - before).elements()) if count_descriptors else []
        if found:
            gc.collect()
        return found

    wait_until(lambda: not leaks(), explain=lambda: f"left behind: {leaks()}")


@pytest.fixture(autouse=True)
def nothing_is_left_behind(request):
    """Fails any test that leaves a process, a socket or shared memory."""
    # The module's pool maps segments as it goes, and is checked when it ends. An S3 client keeps its connections.
    yield from _check_for_leaks(count_descriptors=not {"pool", "store"}.intersection(request.fixturenames))


@pytest.fixture(scope="module")
def _nothing_outlives_the_module():
    yield from _check_for_leaks(count_descriptors=True)


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    """Two CPU workers, for tests that leave them as they found them."""
    with gpupool.Pool(2, devices="cpu") as pool:
        yield pool


@pytest.fixture
def scripts(tmp_path):
    scripts = Scripts(tmp_path)
    yield scripts
    scripts.end_all()


@pytest.fixture(scope="session")
def _emulator_libraries():
    if shutil.which(build.COMPILER) is None:
        pytest.skip(f"the emulated CUDA device needs {build.COMPILER}")
    return build.libraries()


@pytest.fixture
def emulator(_emulator_libraries, tmp_path):
    """An emulated CUDA device. With the CPU wheel it has only the driver."""
    return Emulator(_emulator_libraries, tmp_path)


@pytest.fixture(scope="module")
def module_emulator(_emulator_libraries, tmp_path_factory):
    """The same, for a pool that a module's tests share."""
    return Emulator(_emulator_libraries, tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def driver(_emulator_libraries, tmp_path):
    """An emulated device with only the driver, and none of CUDA's other libraries, whichever wheel is installed."""
    return Emulator(_emulator_libraries._replace(toolkit=None), tmp_path)


@pytest.fixture
def servers(scripts):
    servers = Servers(scripts)
    yield servers
    servers.end_all()


@pytest.fixture(scope="session")
def webgpu_env():
    """The variables under which WebGPU runs on a software Vulkan driver, with device memory of its own."""
    folder = ROOT / ".venv-vulkan"
    drivers = list(folder.glob("share/vulkan/icd.d/lvp_icd.*.json"))
    if not drivers:
        pytest.skip("there is no software Vulkan driver: scripts/install-vulkan installs one")
    return {
        "VK_DRIVER_FILES": str(drivers[0]),
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }
