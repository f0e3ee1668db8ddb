"""A whole training step in six jobs, beside PyTorch DDP, transformers' expert parallelism and DeepSpeed's AutoEP.

Run `make bench`. It exits with 1 if Sennit misses a target in fp32.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import results
import slow_link
import torch
import transformers
import workloads
from contenders import Case, contenders_of
from race import Plan, race
from results import SENNIT, Race
from workloads import JOBS, SHAPES, Job

from sennit.core.launch import run_ranks

CLOSE = 1.05
# Imported once, and not by the ranks of each job.
PRELOADED = "peft", "transformers.models.qwen3_moe.modeling_qwen3_moe"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--precisions", nargs="+", choices=workloads.DTYPES, default=["fp32"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="where to write all timings")
    parser.add_argument("--settings-from", nargs="+", default=[], help="earlier --json files, whose settings are kept")
    parser.add_argument(
        "--close-peers",
        action="store_true",
        help=f"leave out the peers that took over {CLOSE} times as long as the fastest one in --settings-from",
    )
    parser.add_argument("--link-rate", type=float, help="in MB/s, in place of the rate that the job fine gives")
    parser.add_argument("--plan", type=Path, help=argparse.SUPPRESS)  # How this script calls itself behind the link.
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.link_rate is not None and arguments.link_rate <= 0):
        parser.error("--rounds and --link-rate must be above 0.")
    if arguments.close_peers and not arguments.settings_from:
        parser.error("--close-peers needs --settings-from.")
    if "slow-link" in arguments.jobs and arguments.link_rate is None:
        arguments.jobs.append("fine")
    return arguments


def entrants(job: Job, earlier: list[Race], only_close: bool) -> dict[str, dict[str, str] | None]:
    settings: dict[str, dict[str, str] | None] = dict.fromkeys(contenders_of(job))
    for run in earlier:
        settings |= {name: result["setting"] for name, result in run.contenders.items()}
    if not (only_close and earlier):
        return settings
    close = {name for run in earlier for name in run.contenders if run.ratio(name) <= CLOSE * run.lead}
    return {name: setting for name, setting in settings.items() if name == SENNIT or name in close}


def link_rate(fine: Race, precision: str) -> float:
    """At this rate, sending a copy of a token to each remote expert takes as long as the fastest unhindered step."""
    payload = workloads.bytes_to_remote_experts(SHAPES["fine"], workloads.DTYPES[precision])
    return payload / min(map(fine.seconds, fine.contenders))


def run_here(plan: Plan) -> Race:
    return run_ranks(race, workloads.RANKS, plan, preload=PRELOADED)[0]


def run_behind_link(plan: Plan) -> Race:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plan")
        file.write_bytes(pickle.dumps(plan))
        command = [sys.executable, __file__, "--plan", str(file)]
        subprocess.run(slow_link.behind_link(plan.link_rate, command), check=True)
        return pickle.loads(file.with_name("race").read_bytes())


def saved_model(shape: str, folder: Path) -> Path:
    if not (folder / shape).exists():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(SHAPES[shape].config()).save_pretrained(folder / shape)
    return folder / shape


def main() -> int:
    arguments = parse_arguments()
    workloads.restart_with_a_steady_allocator()
    if arguments.plan:
        plan = pickle.loads(arguments.plan.read_bytes())
        arguments.plan.with_name("race").write_bytes(pickle.dumps(run_here(plan)))
        return 0
    if "slow-link" in arguments.jobs:
        slow_link.require_namespace()
    transformers.logging.disable_progress_bar()
    earlier, races = results.read(arguments.settings_from), dict[str, Race]()
    with tempfile.TemporaryDirectory() as folder:
        for precision, name in ((each, name) for each in arguments.precisions for name in JOBS):
            if name not in arguments.jobs:
                continue
            job, title, fine, rate = JOBS[name], f"{name}, {precision}", races.get(f"fine, {precision}"), None
            if job.slow_link:
                rate = 1e6 * arguments.link_rate if arguments.link_rate else link_rate(fine, precision)
            case = Case(job, saved_model(job.shape, Path(folder)), precision)
            settings = entrants(job, earlier.get(title, []), arguments.close_peers)
            guide = earlier.get(f"fine, {precision}", [fine])[0] if job.shape == "fine" and not job.lora else None
            plan = Plan(case, arguments.rounds, settings, guide, rate)
            races[title] = run_behind_link(plan) if job.slow_link else run_here(plan)
            results.show_race(title, races[title])
            if arguments.json:
                arguments.json.write_text(json.dumps({title: asdict(each) for title, each in races.items()}, indent=1))
    results.show_leads({title: [each] for title, each in races.items()})
    return int(any(title.endswith("fp32") and each.lead < each.target for title, each in races.items()))


if __name__ == "__main__":
    sys.exit(main())
