"""The fixtures that run each test on every backend, and that find the data sets."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.targets import IMITATED_GPU, NAMES, find_target

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"comma-separated: by default those of {', '.join(NAMES)} that exist; "
        f"{IMITATED_GPU} and jax.numpy only if named",
    )


def pytest_configure(config):
    asked = config.getoption("--backends")
    names = asked.split(",") if asked else [name for name in NAMES if find_target(name)]
    absent = [name for name in names if find_target(name) is None]
    if absent:
        raise pytest.UsageError(f"these backends are not available: {', '.join(absent)}")
    config.backend_names = names


def pytest_report_header(config):
    absent = [name for name in NAMES if name not in config.backend_names]
    return f"backends: {', '.join(config.backend_names)} (not run: {', '.join(absent) or 'none'})"


def pytest_generate_tests(metafunc):
    names = metafunc.config.backend_names
    for fixture, chosen in [
        ("on", names),
        ("on_native", [name for name in names if not name.startswith("strict")]),
        ("on_torch", [name for name in names if name.startswith("torch")]),
    ]:
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [find_target(name) for name in chosen], ids=chosen)


@pytest.fixture(autouse=True)
def _imitate_a_gpu(request, monkeypatch):
    if IMITATED_GPU in request.node.name:
        monkeypatch.setattr(find_target(IMITATED_GPU).backend, "on_host", lambda x: False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("NMODE_DATA"):
        pytest.skip("NMODE_DATA does not name the folder of data sets")
    return Path(os.environ["NMODE_DATA"])
