import os
import runpy
import signal
from pathlib import Path

import pytest
import tiny
from hypothesis import settings

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=tiny.CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def _each(family):
    return tiny.build(family)


@pytest.fixture
def model(_each):
    """A tiny model of each family in turn. Every test that uses it is also a test for leaked hooks."""
    yield _each
    assert not tiny.leftovers(_each)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A random encoder. It knows no meanings, but like any other it finds a token nearest to itself."""
    folder = tmp_path_factory.mktemp("embedder")
    tiny.encoder().save_pretrained(folder)
    tiny.tokenizer("$A").save_pretrained(folder)
    return folder


@pytest.fixture
def llama():
    return tiny.build()


@pytest.fixture
def any_gap():
    with tiny.any_gap():
        yield
