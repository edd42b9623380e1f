"""Every task of the project. `nox -l` lists them; arguments after `--` go to the tool."""

import re
import shutil
import subprocess

import nox

nox.options.sessions = ["tests", "lint", "typecheck"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml("pyproject.toml")
# Two test processes with one thread each are quicker than one with two.
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


def install(session: nox.Session, *groups: str, extras: str = "") -> None:
    """Install the checkout and some of pyproject.toml's dependency groups."""
    session.install("-e", f".{extras}", *nox.project.dependency_groups(PROJECT, *groups))


def pytest(session: nox.Session, *options: str) -> None:
    session.run("pytest", "-n", "auto", *options, *session.posargs, env=ONE_THREAD)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, the docstrings' examples and the manual's, on every backend here."""
    install(session, "test")
    pytest(session)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the layers of imports."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source's types."""
    install(session, "typecheck")
    session.run("mypy")


@nox.session
def demo(session: nox.Session) -> None:
    """Fit CP and Tucker to real data, and cluster a binary tensor."""
    install(session, "demo")
    session.run("python", "examples/demo.py")


@nox.session
@nox.parametrize("backend", [nox.param(name, id=name) for name in ("numpy", "torch")])
def benchmarks(session: nox.Session, backend: str) -> None:
    """Time one CPU backend beside the peers."""
    install(session, "benchmark")
    output = f"benchmarks/results/{backend}.json"
    session.run(
        "python", "-m", "benchmarks", "--backend", backend, "--output", output, *session.posargs
    )


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the tests and the benchmarks on CuPy and on PyTorch with CUDA."""
    if (
        not shutil.which("nvidia-smi")
        or subprocess.run(["nvidia-smi", "-L"], check=False).returncode
    ):
        session.error("this session needs an NVIDIA GPU, and nvidia-smi finds none")
    session.install("torch")
    cuda = session.run("python", "-c", "import torch; print(torch.version.cuda)", silent=True)
    if not (major := re.search(r"^(\d+)\.\d+$", cuda or "", re.MULTILINE)):
        session.error("pip installed a PyTorch without CUDA; install a CUDA build in .nox/gpu")
    install(session, "test-tools", extras=f"[cuda{major[1]}]")
    pytest(session, "--backends", "cupy,torch-cuda", "--maxprocesses", "12")
    session.run("python", "-m", "benchmarks", "--backend", "torch-cuda", "--backend", "cupy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the API reference from the docstrings, into site/."""
    install(session, "docs")
    session.run(
        "pdoc", "-d", "google", "-o", "site", "nmode", "nmode.nn", "nmode.plot", "nmode.sklearn"
    )


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the tests on the oldest versions that pyproject.toml allows."""
    extras = PROJECT["project"]["optional-dependencies"]
    wanted = [
        *PROJECT["project"]["dependencies"],
        *extras["sparse"],
        *extras["dask"],
        *extras["plot"],
    ]
    pins = [requirement.replace(">=", "==") for requirement in (*wanted, *extras["torch"])]
    tools = nox.project.dependency_groups(PROJECT, "test-tools")
    session.install("-e", ".", *pins, *tools, "pandas")  # the docstrings' examples need pandas
    pytest(session, "--backends", "numpy,torch")


@nox.session
def jax(session: nox.Session) -> None:
    """Run the tests on JAX, which has no adapter. It compiles for long, so name a few after --."""
    session.install("jax")
    install(session, "test")
    session.env["JAX_ENABLE_X64"] = "1"
    pytest(session, "--backends", "jax.numpy", "-k", "jax")
