"""Usage: bench.py [NAME ...]. docs/benchmarks.md describes each. With RESUME=1, finished simulations are kept."""

import importlib
import os
import shutil
import signal
import sys

SIMULATED = ("scaling", "methods", "untuned", "members", "choices")
BENCHMARKS = dict.fromkeys(SIMULATED, "scaling") | {
    "home": "home",
    "fixed_cost": "home",
    "thin_link": "home",
    "codec": "codec",
    "crowd": "crowd",
    "churn": "crowd",
    "stragglers": "stragglers",
    "hundreds": "hundreds",
    "size": "size",
    "round_cost": "cost",
    "largest": "cost",
    "saving": "cost",
    "joining": "joining",
    "race": "race",
}


def main(names):
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"there is no benchmark {unknown[0]}; there are: {', '.join(BENCHMARKS)}")
    if set(names or BENCHMARKS) - {*SIMULATED, "hundreds"} and (os.geteuid() or not shutil.which("tc")):
        sys.exit("these benchmarks make network namespaces, which needs root and iproute2")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its peers and namespaces go with it
    os.environ.update(POTLUCK_TEST_TIMEOUT="900", HF_HUB_DISABLE_TELEMETRY="1")
    from report import FOLDER, RUNS, Report

    if not os.environ.get("RESUME"):
        shutil.rmtree(RUNS, ignore_errors=True)
    for name in names or BENCHMARKS:
        report = Report(name)
        getattr(importlib.import_module(BENCHMARKS[name]), name)(report)
        report.save_plot()
    print(f"\nThe figures and plots are in {FOLDER}")


if __name__ == "__main__":
    main(sys.argv[1:])
