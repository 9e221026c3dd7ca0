"""farfield beside plain code on one GPU, on generated data, with no network: `python -m benchmarks.gpu`.

Each phase runs in a process of its own under a time limit, and the limits add up to less than 8 minutes.
`--small` checks the set-up on a CPU.
"""

import argparse
import contextlib
import functools
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each phase's module, its function, and its limit in seconds.
PHASES = {
    "bare": ("gpu_extraction", "bare", 45),
    "one": ("gpu_extraction", "one_backbone", 115),
    "four": ("gpu_extraction", "four_backbones", 85),
    "sweep": ("gpu_sweep", "run", 140),
    "training": ("gpu_training", "run", 30),
    "compile": ("gpu_extraction", "compiled", 60),
}


def say(began, text):
    print(f"[{time.time() - began:4.0f} s] {text}", flush=True)


def run_phase(name, folder, small, began):
    import torch

    if not small and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU. --small runs on a CPU.")
    module, function, _ = PHASES[name]
    phase = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    phase(folder, "cuda" if torch.cuda.is_available() else "cpu", small, functools.partial(say, began))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, which also run on a CPU")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--no-limits", action="store_true", help="let each phase take as long as it needs")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_phase(options.phases[0], Path(options.child[0]), options.small, float(options.child[1]))
        return

    began, failed = time.time(), []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.phases:
            command = [
                sys.executable,
                "-m",
                "benchmarks.gpu",
                "--phases",
                name,
                "--child",
                folder,
                str(began),
            ]
            limit, status = None if options.no_limits else PHASES[name][2], None
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = subprocess.run(command + ["--small"] * options.small, timeout=limit).returncode
            if status != 0:
                say(began, f"{name} failed" if status else f"{name} was stopped at its limit of {limit} s")
                failed.append(name)
    raise SystemExit(f"These phases did not finish: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
