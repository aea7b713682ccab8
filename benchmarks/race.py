"""Race rillet against its peers, side by side in one run.

Each contender runs in its own process and is paused while another is timed.
After the timing, each one's results and gradients are compared with TensorFlow's.
If any contender fails or differs, that workload scores 0.
"""

import argparse
import hashlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from workloads import WORKLOADS, Workload

HERE = Path(__file__).parent
EXPORTS = Path.home() / ".cache" / "rillet-race"
ROUNDS = 5
CONTENDERS = {  # name: (engine, mode); tensorflow comes first, as the reference
    "eager": {"tensorflow": ("tf", "eager"), "torch": ("torch", "eager"), "rillet": ("tf", "eager")},
    "compiled": {
        "tensorflow": ("tf", "graph"),
        "tf-xla": ("tf", "xla"),
        "jax": ("jax", "jit"),
        "jax-unrolled": ("jax", "unrolled"),
        "torch": ("torch", "eager"),
        "torch.compile": ("torch", "compile"),
        "rillet": ("tf", "graph"),
    },
    "serve": {
        "tensorflow": ("tf", "graph"),
        "tf-xla": ("tf", "xla"),
        "onnxruntime": ("onnxruntime", ""),
        "openvino": ("openvino", ""),
        "rillet": ("tf", "graph"),
    },
}


@dataclass
class Runner:
    process: subprocess.Popen[str]
    start: dict[str, Any] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)

    def result(self) -> dict[str, Any]:
        """Wait for the worker's next report, then pause it. Empty if the worker died."""
        for line in self.process.stdout:
            if line.startswith("RESULT "):
                self.process.send_signal(signal.SIGSTOP)
                return json.loads(line.removeprefix("RESULT "))
        return {}

    def ask(self, command: str) -> dict[str, Any]:
        self.process.send_signal(signal.SIGCONT)
        print(command, file=self.process.stdin, flush=True)
        return self.result()


def exported(work: Workload, python: str) -> str:
    size = json.dumps(work.size)
    folder = EXPORTS / f"{work.model}-{hashlib.sha256(size.encode()).hexdigest()[:8]}"
    if not (folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [python, HERE / "export.py", work.model, size, folder], check=True, capture_output=True
        )
    return str(folder)


def launch(name: str, work: Workload, args: argparse.Namespace) -> Runner:
    engine, mode = CONTENDERS[work.group][name]
    folder = exported(work, args.peers) if work.group == "serve" else ""
    job = json.dumps(dict(engine=engine, mode=mode, model=work.model, size=work.size, folder=folder))
    # A pinned OpenBLAS core type would hold NumPy below its real speed.
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    env["RUNTIME"] = "rillet" if name == "rillet" else "tensorflow"
    command = [args.python if name == "rillet" else args.peers, HERE / "worker.py", job]
    with tempfile.TemporaryFile("w+") as log:
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        runner = Runner(subprocess.Popen(command, env=env, text=True, **pipes))
        runner.start = runner.result()
        if not runner.start:
            log.seek(0)
            print(f"  {name:14} FAILED: {(log.read().splitlines() or ['no message'])[-1][:150]}")
    return runner


def agrees(got: dict[str, Any], want: dict[str, Any]) -> bool:
    def near(a: list[float], b: list[float], tolerance: float) -> bool:
        return len(a) == len(b) and np.linalg.norm(np.subtract(a, b)) <= tolerance * np.linalg.norm(b)

    gradients = zip(got["gradients"], want["gradients"], strict=True)
    return near(got["results"], want["results"], 2e-4) and all(near(a, b, 5e-3) for a, b in gradients)


def race(work: Workload, args: argparse.Namespace) -> float:
    """Print every contender's figures; return the best peer's time over rillet's, or 0."""
    launched: dict[str, Runner] = {}
    try:
        for name in CONTENDERS[work.group]:
            if name not in args.skip:
                launched[name] = launch(name, work, args)
        runners = {name: runner for name, runner in launched.items() if "first" in runner.start}
        for _ in range(ROUNDS):
            for runner in runners.values():
                runner.times.append(runner.ask("time")["seconds"])
        checks = {name: runner.ask("check") for name, runner in runners.items()}
    finally:
        for runner in launched.values():
            runner.process.kill()
            runner.process.wait()
    wrong = {name for name in runners if not agrees(checks[name], checks["tensorflow"])}
    seconds = {name: statistics.median(runner.times) for name, runner in runners.items()}
    for name, runner in runners.items():
        start = f"first result after {runner.start['first']:5.2f} s {runner.start['megabytes']:6.0f} MB"
        print(f"  {name:14}{seconds[name] * 1e6:12.1f} us   {start}{'   WRONG RESULT' * (name in wrong)}")
    ours = seconds.pop("rillet", None)
    fair = not wrong and all(runner.start for runner in launched.values())
    return min(seconds.values()) / ours if ours and fair else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument("--python", default=sys.executable, help="interpreter that has rillet")
    parser.add_argument("--peers", default=sys.executable, help="interpreter that has the peers")
    parser.add_argument("--skip", nargs="*", default=[], help="contenders to leave out")
    parser.add_argument("--sizes", type=Path, help='JSON: {workload: {"model": ..., "size": {...}}}')
    args = parser.parse_args()
    changes = json.loads(args.sizes.read_text()) if args.sizes else {}
    ratios = {}
    for name, work in WORKLOADS.items():
        if not args.names or {name, work.group} & set(args.names):
            print(name, flush=True)
            ratios[name] = race(replace(work, **changes.get(name, {})), args)
            print(f"  rillet is {ratios[name]:.2f}x the best peer", flush=True)
    mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else 0.0
    worst = min(ratios, key=ratios.__getitem__)
    print(f"geomean {mean:.2f}x the best peer, worst {ratios[worst]:.2f}x ({worst})")
    sys.exit(not mean)


if __name__ == "__main__":
    main()
