import subprocess
import sys

import nmode


def test_importing_loads_no_optional_library():
    optional = {"torch", "cupy", "scipy", "numba", "dask", "matplotlib", "pandas", "narwhals"}
    optional.add("sklearn")
    script = f"import sys; sys.path[:] = {sys.path!r}; import nmode; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "nmode" in loaded.stdout.split()
    assert optional.isdisjoint(loaded.stdout.split())


def test_every_public_function_has_an_example():
    functions = [name for name in nmode.__all__ if name.islower()]
    assert [name for name in functions if ">>>" not in getattr(nmode, name).__doc__] == []
