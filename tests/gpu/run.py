"""Runs the GPU suite from a checkout, and writes its results as Markdown.

It needs this machine's own torch, transformers and pytest: no install and no network. Parts that are run one after
another, on the same machine and commit, add up in the same file.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PARTS = [*sorted(path.stem.removeprefix("test_cuda_") for path in HERE.glob("test_cuda_*.py")), "speed"]
LIMIT_SECONDS = 470


def describe_machine(rehearsing):
    import torch
    import transformers

    gpus = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    devices = ", ".join(f"{count} x {name}" for name, count in gpus.items())
    if rehearsing:
        devices, ranks = "none. **This is a rehearsal on the stand-in: nothing ran on a GPU.**", "4 on the CPU, gloo"
    elif not gpus:
        sys.exit("torch sees no GPU here. To rehearse the suite on the CPU, add --rehearse.")
    elif gpus.total() == 1:
        ranks = "4 that share the GPU, over gloo and through the host. **NCCL did not run.**"
    else:
        ranks = f"one on each GPU, over NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    lines = [f"GPUs: {devices}", f"Ranks: {ranks}", f"{versions}, transformers {transformers.__version__}"]
    return "".join(f"- {line}\n" for line in (*lines, f"Commit: {commit.stdout.strip() or 'unknown'}"))


def run_limited(arguments, output=None):
    """The exit status, or None at the time limit. No rank outlives it."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=output, start_new_session=True)
    try:
        return process.wait(LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def run_tests(part, folder):
    report = folder / "report.xml"
    # The suite starts ranks in its own way, and the machine's pytest plugins may need anything.
    flags = ["-m", "gpu", "-v", "--noconftest", "-p", "no:cacheprovider", f"--junitxml={report}"]
    status = run_limited(["-m", "pytest", str(HERE / f"test_cuda_{part}.py"), *flags])
    if not report.exists():
        return status, "no report", ""
    counts, reasons = Counter(), {}
    for case in ElementTree.parse(report).iter("testcase"):
        found = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if found is None else "skipped" if found.tag == "skipped" else "FAILED"
        counts[outcome] += 1
        if found is not None:
            lines = found.get("message", "").strip().splitlines() or [""]
            reasons.setdefault(f"{outcome}: {lines[-1][:300]}", []).append(f"`{case.get('name')}`")
    details = "".join(f"- {reason} ({_some(names)})\n" for reason, names in reasons.items())
    return status, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), details


def _some(names):
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def run_speed(_part, folder):
    if "SENNIT_REHEARSAL" in os.environ:
        return 0, "skipped", "- skipped: a rehearsal has no speed to measure\n"
    with (folder / "table").open("w") as output:
        status = run_limited([str(ROOT / "benchmarks/gpu_layer.py")], output)
    return status, "one MoE block", (folder / "table").read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}. Each stops within 8 minutes")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-results.md", help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with a stand-in for the GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    paths = [ROOT / "src", ROOT / "tests/helpers", HERE, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    if arguments.rehearse:
        os.environ.update(SENNIT_REHEARSAL="1", CUDA_VISIBLE_DEVICES="")
    header, out, has_failed = describe_machine(arguments.rehearse), arguments.out, False
    earlier = out.read_text() if out.exists() else header
    if not earlier.startswith(header):
        print(f"{out} is of another machine or commit. It is now {out.replace(f'{out}.{int(time.time())}')}.")
        earlier = header
    sections = {match[1]: match[0] for match in re.finditer(r"(?ms)^\*\*(\w+)\*\*.*?(?=^\*\*|\Z)", earlier)}
    out.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            status, summary, details = (run_speed if part == "speed" else run_tests)(part, Path(folder))
        failure = "" if status == 0 else "FAILED at the time limit: " if status is None else "FAILED: "
        has_failed |= bool(failure)
        sections[part] = f"**{part}**: {failure}{summary}, in {time.monotonic() - start:.0f} s\n\n{details}"
        out.write_text(header + "".join(f"\n{sections.get(name, f'**{name}**: not run').strip()}\n" for name in PARTS))
    print(f"\n{out.read_text()}\nThese results are in {out}.")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
