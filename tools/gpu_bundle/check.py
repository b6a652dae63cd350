"""Check s2anet on this machine's GPU, using only this directory.

It installs nothing and needs no network. Each stage writes its report when it ends, so stages can
run separately. Without a GPU the same stages run on the CPU, at smaller sizes.
"""

import argparse
import compileall
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
STAGE_TIMEOUT = 115  # seconds
# These stages train for a fixed time, and then predict and score.
LONG_STAGE_TIMEOUTS = {"yolo26-r18": 180, "small-2-minutes": 200, "medium-5-minutes": 380}
BENCHMARK_STAGES = "small", "small-compiled", "r50", "r50-compiled", *LONG_STAGE_TIMEOUTS
STAGES = "ops", "sanitizers", "step", "use", "speed", *BENCHMARK_STAGES
CPU_TIMEOUT = 900
# Both run in the stage "ops". The first counts every Python tensor in the process, and tests no
# kernel. In the second, racecheck reports an internal error in cuBLAS's float16 matrix product.
LEAK_TEST, FLOAT16_PRODUCT_TEST = "leak_no_tensors", "(16_bit_storage and 16-dtype0)"
UNSANITIZED_TESTS = {
    "memcheck": [LEAK_TEST],
    "racecheck": [LEAK_TEST, FLOAT16_PRODUCT_TEST],
    "synccheck": [LEAK_TEST],
}
S2ANET = sys.executable, "-m", "s2anet"
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
OP_TESTS = *PYTEST, "tests/ops"
STEP_TESTS = "tests/engine/test_static_step.py", "tests/engine/test_step_obstacles.py"
# An untrained model scores 0, and a few minutes on a CPU give several times this.
CHECK_MAP_SCRIPT = (
    "import json, sys; assert json.load(open(sys.argv[1]))['mAP'] > 0.03, 'mAP is too low'"
)


@dataclass
class Step:
    """One command of a stage, and its result."""

    title: str
    command: list[str]
    tail_line_count: int = 30  # of the output, for the report
    env: dict[str, str] = field(default_factory=dict)
    status: str = "not run"
    seconds: float = 0
    output: str = ""

    def run(self, env: dict[str, str], deadline: float) -> None:
        """Run the command in `env`, and kill it at `deadline`, a `time.monotonic()` value."""
        start = time.monotonic()
        with subprocess.Popen(
            self.command,
            cwd=BUNDLE,
            env=env | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that its data workers can be stopped with it
        ) as process:
            try:
                self.output = process.communicate(timeout=max(0, deadline - start))[0]
                self.status = "FAILED" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                self.output, self.status = process.communicate()[0], "TIMED OUT"
        self.seconds = time.monotonic() - start
        print(f"{self.title}: {self.status}, {self.seconds:.0f} s", flush=True)

    def format_section(self) -> str:
        """Return the command and the end of its output as Markdown."""
        lines = [line for line in self.output.splitlines() if line.strip()]
        tail = lines[-(self.tail_line_count if self.status == "passed" else 100) :]
        body = "\n".join(f"    {line}" for line in (f"$ {shlex.join(self.command)}", *tail))
        return f"## {self.title}\n\n{body}\n"


def list_op_checks(on_gpu: bool) -> list[Step]:
    """Return the steps of the stage "ops"."""
    tests = ["-m", "not slow and not heavy and not gpu", "-k", "compiled and not emulated"]
    return [
        Step("Versions and kernels", [*S2ANET, "doctor"]),
        Step(
            "Each op against its reference", [*OP_TESTS, *(["-m", "gpu"] if on_gpu else tests)], 3
        ),
    ]


def list_sanitizer_checks(on_gpu: bool) -> list[Step]:
    """Return the steps of the stage "sanitizers", or none without a GPU and compute-sanitizer."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    sanitizer, steps = shutil.which("compute-sanitizer", path=search_path), []
    for tool in UNSANITIZED_TESTS if sanitizer and on_gpu else ():
        command = [str(sanitizer), f"--tool={tool}", "--error-exitcode=1"]
        command += ["--kernel-name=kns=s2anet", *OP_TESTS, "-m", "gpu and not slow and not heavy"]
        command += ["-k", f"not ({' or '.join(('reference', *UNSANITIZED_TESTS[tool]))})"]
        # torch's allocator would hide out-of-bounds accesses, but speeds up the other tools.
        env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
        steps.append(Step(f"The ops under compute-sanitizer's {tool}", command, 3, env))
    return steps


def list_user_steps(on_gpu: bool, output_directory: Path) -> list[Step]:
    """Return the steps of the stage "use": train, predict and score into `output_directory`."""
    checkpoint, path_flags = (
        str(output_directory / "run/last.pth"),
        ["--data=data", f"--work-dir={output_directory / 'run'}"],
    )
    train = [*S2ANET, "train", "s2anet_small", *path_flags, f"--minutes={0.7 if on_gpu else 3}"]
    images = sorted(str(path) for path in (BUNDLE / "data/val/images").iterdir())
    predict = [
        *S2ANET,
        "predict",
        checkpoint,
        "data/val/images",
        "--half",
        f"--out={output_directory / 'detections'}",
    ]
    score = [
        *S2ANET,
        "eval",
        "--labels=data/val/labelTxt",
        f"--detections={output_directory / 'detections'}",
    ]
    score += [
        f"--json={output_directory / 'metrics.json'}",
        f"--report={output_directory / 'scores.html'}",
    ]
    draw = [*S2ANET, "predict", checkpoint, *images[:: len(images) // 8 + 1], "--half"]
    return [
        Step("Training", train, 14),
        Step("Predicting with --half", predict, 4),
        Step("The score of those predictions", score),
        Step(
            "The model has learned",
            [sys.executable, "-c", CHECK_MAP_SCRIPT, str(output_directory / "metrics.json")],
        ),
        Step(
            "Overlays",
            [
                *draw,
                f"--out={output_directory / 'detections.json'}",
                f"--show-dir={output_directory / 'overlays'}",
            ],
            2,
        ),
    ]


def list_timings(on_gpu: bool, checkpoint: str) -> list[Step]:
    """Return the steps of the stage "speed", which predicts with `checkpoint`."""

    def make_step(title: str, name: str, gpu_flags: str, cpu_flags: str, *files: str) -> Step:
        flags = (gpu_flags if on_gpu else cpu_flags).split()
        return Step(title, [sys.executable, f"tools/benchmarks/{name}.py", *files, *flags])

    return [
        make_step("AlignConv speed", "align_conv", "--device=cuda", "--channels=64 --side=32"),
        make_step("Prediction speed", "predict", "", "--side=1024", checkpoint, "data/val/images"),
    ]


def list_steps(stage: str, on_gpu: bool, output_directory: Path) -> list[Step]:
    """Return the steps of `stage`, which write to `output_directory`."""
    if stage in BENCHMARK_STAGES:
        command = [sys.executable, "tools/benchmarks/gpu_training.py", "data", "--only", stage]
        flags = [f"--out={output_directory / 'benchmark'}", *([] if on_gpu else ["--rehearse"])]
        return [Step(f"The training benchmark's stage {stage}", [*command, *flags])]
    pytest = [*PYTEST, *(["-m", "gpu"] if on_gpu else [])]
    return {
        "ops": list_op_checks(on_gpu),
        "sanitizers": list_sanitizer_checks(on_gpu),
        "step": [Step(f"The tests in {path}", [*pytest, path], 3) for path in STEP_TESTS],
        "use": list_user_steps(on_gpu, output_directory),
        "speed": list_timings(on_gpu, str(output_directory / "run/last.pth")),
    }[stage]


def unpack_bundle(site: Path) -> dict[str, str]:
    """Extract the wheels and weights to `site`, and return the environment that uses them."""
    for wheel in BUNDLE.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    compileall.compile_dir(site, quiet=2, workers=0)  # as pip does; it shortens each start-up
    shutil.unpack_archive(BUNDLE / "weights.zip", site / "hub")
    paths = {"PYTHONPATH": site, "S2ANET_CACHE": site / "cache", "HF_HUB_CACHE": site / "hub"}
    settings = {"HF_HUB_OFFLINE": "1", "COLUMNS": "100", "PYTHONUNBUFFERED": "1"}
    return {**os.environ, **{name: str(path) for name, path in paths.items()}, **settings}


def write_report(path: Path, machine: str, steps: list[Step], notes: list[str]) -> None:
    """Write the results of `steps` on `machine` to `path` as Markdown, after `notes`."""
    rows = [f"| {step.title} | {step.status} | {step.seconds:.0f} |" for step in steps]
    table = "\n".join(["| Step | Result | Seconds |", "|---|---|--:|", *rows, ""])
    parts = [f"# s2anet on {machine}\n", *(f"{note}\n" for note in notes), table]
    path.write_text(
        "\n".join([*parts, *(step.format_section() for step in steps)]), encoding="utf-8"
    )


def run_stage(stage: str, steps: list[Step], env: dict[str, str], on_gpu: bool) -> None:
    """Run the `steps` of `stage` in `env`, under the stage's timeout."""
    timeout = LONG_STAGE_TIMEOUTS.get(stage, STAGE_TIMEOUT) if on_gpu else CPU_TIMEOUT
    deadline = time.monotonic() + timeout
    # Tests may run concurrently. Timed steps, including training, run one at a time.
    is_parallel = on_gpu and stage in ("ops", "sanitizers", "step")
    with ThreadPoolExecutor(len(steps) + 1 if is_parallel else 1) as pool:
        list(pool.map(lambda step: step.run(env, deadline), steps))


def main() -> int:
    """Run the selected stages, and return 1 if any step failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=BUNDLE / "results", help="the directory for STAGE.md"
    )
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    args = parser.parse_args()
    import torch

    output_directory, on_gpu, has_failed = args.out.resolve(), torch.cuda.is_available(), False
    machine = torch.cuda.get_device_name() if on_gpu else "the CPU, because torch detects no GPU"
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        env = unpack_bundle(Path(site))
        for stage in args.only:
            steps = list_steps(stage, on_gpu, output_directory)
            run_stage(stage, steps, env, on_gpu)
            notes = [] if steps else ["This stage needs a GPU and compute-sanitizer."]
            write_report(output_directory / f"{stage}.md", machine, steps, notes)
            has_failed |= any(step.status != "passed" for step in steps)
    print(f"The reports are in {output_directory}")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
