"""Run suites, write their results as JSON, and print one table, worst ratio first."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import sys
import warnings
from pathlib import Path

from benchmarks import report, suites
from benchmarks.harness import BACKENDS, Bench


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(names)}; by default all that apply"
    )
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="may be repeated")
    parser.add_argument("--match", default="", help="run only cases whose name contains this")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/latest.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"unknown suites: {', '.join(unknown)}")

    warnings.simplefilter("ignore")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    machine = {"platform": platform.platform(), "cores": os.cpu_count()}
    rows = []
    for backend in options.backend or ["numpy", "torch"]:
        bench = Bench(backend, options.match)
        for name in options.suites or [n for n in names if (n == "gpu") == bench.on_gpu]:
            suite = importlib.import_module(f"benchmarks.suites.{name}")
            if backend not in suite.BACKENDS:
                continue
            for row in suite.run(bench):
                rows.append({"suite": name, "backend": backend, **vars(row), "ratio": row.ratio})
                print(report.line(rows[-1]), file=sys.stderr, flush=True)
                options.output.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    print(report.table(rows))


main()
