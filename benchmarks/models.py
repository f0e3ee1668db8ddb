"""Checks every MoE family of the installed transformers, and the common dense ones. `make models` writes the table."""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import sennit
from sennit.engine.splitting import plan_splits
from sennit.hf.families import moe_families, sample_config
from sennit.hf.shrink import seeded_model, shrink
from sennit.launch import run_ranks, start_server
from sennit.options import Options
from sennit.verification.alone import sgd
from sennit.verification.compare import Trial, run_trial
from sennit.verification.samples import ragged_batch

DENSE = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt2", "bert"]
MULTIMODAL = ["aria", "glm5_next", "minimax_m3_vl", "mistral4", "qwen3_vl_moe"]
BATCH = ragged_batch(3, 11, 100)
INTRODUCTION = """# Models

`make models` writes this page. It takes each causal language model of transformers {version} that has the shared
experts interface, then some multimodal and dense ones, and shrinks it as [`sennit verify`](verify.md) does. All ran
on the CPU, in fp32, on text alone.

- **EP**: equal to one process with `ep=2` on 2 ranks. For a dense model, with ZeRO 1 alone.
- **TP** and **PP**: equal with `ep=2, tp=2, pp=2` on 4 ranks. Where that is refused, each is tried without the other.
- **Files**: saved, opened with `open_model`, trained for a step on 2 ranks and exported. `from_pretrained` then gives
  the engine's logits.
- **Whole under TP**: the modules that each TP rank holds and runs whole. The result is the same.

{summary}

| family | EP | TP | PP | files | whole under TP |
|---|---|---|---|---|---|
"""


def small_config(family: str) -> transformers.PreTrainedConfig:
    return shrink(sample_config(family), ep=2, tp=2, layers=2)


def compare(config: transformers.PreTrainedConfig, ranks: int, **degrees: int) -> str:
    make = partial(seeded_model, config)
    trial = Trial("", make, make, [BATCH], Options(clip=1.0, **degrees), {})
    try:
        verdict = run_ranks(run_trial, ranks, trial, timeout=300)[0]
    except (sennit.ModelError, sennit.LayoutError) as error:
        return f"refused: {error}"
    except sennit.RankError as error:
        return f"CRASHED: {error}"
    return "equal" if verdict else f"{verdict.outcome.upper()}: {verdict}"


def step_and_export(folder: Path, ep: int) -> tuple[torch.Tensor, torch.Tensor]:
    model = sennit.open_model(folder / "saved")
    engine = sennit.parallelize(model, sgd(model), ep=ep, clip=1.0)
    before = engine.predict(BATCH)
    engine.step(BATCH)
    engine.export(folder / "exported")
    return before, engine.predict(BATCH)


def round_trip(config: transformers.PreTrainedConfig, ep: int) -> str:
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder, model = Path(name), seeded_model(config)
        model.save_pretrained(folder / "saved")
        try:
            logits = run_ranks(step_and_export, 2, folder, ep, timeout=300)[0]
        except sennit.SennitError as error:
            return f"CRASHED: {error}"
        for part, ours in zip(("saved", "exported"), logits, strict=True):
            stock = type(model).from_pretrained(folder / part, experts_implementation="eager")
            theirs = stock(BATCH["input_ids"], attention_mask=BATCH["attention_mask"], use_cache=False).logits
            is_token = BATCH["attention_mask"] == 1
            if not (ours - theirs)[is_token].norm() <= 2e-4 * theirs[is_token].norm():
                return f"DIFFERENT: the logits of the {part} model"
        return "equal" if not torch.equal(*logits) else "DIFFERENT: the step changed nothing"


def check_family(family: str) -> dict[str, str]:
    config, ep = small_config(family), 1 if family in DENSE else 2
    results = {"ep": compare(config, 2, ep=ep), "all": compare(config, 4, ep=ep, tp=2, pp=2)}
    is_refused = results["all"].startswith("refused")
    results["tp"] = compare(config, 2, ep=ep, tp=2) if is_refused else results["all"]
    results["pp"] = compare(config, 2, pp=2) if is_refused else results["all"]
    return results | {"files": round_trip(config, ep)}


def whole_under_tp(family: str) -> str:
    try:
        paths = plan_splits(seeded_model(small_config(family)), 2, None).replicated
    except sennit.LayoutError:
        return ""
    towers = [path for path in paths if re.search("vis(ion|ual)|audio|projector", path)]
    names = {f"`{re.split(r'[.][0-9]+[.]', path, maxsplit=1)[-1]}`" for path in paths if path not in towers}
    return ", ".join(sorted(names) + ["the image and sound towers"] * bool(towers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default all")
    parser.add_argument("--out", type=Path, help="where to write the table")
    arguments, moe = parser.parse_args(), moe_families()
    start_server(["sennit.verification"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results, rows, reasons = {}, [], []
    for family in arguments.families or [*moe, *MULTIMODAL, *DENSE]:
        results[family] = result = check_family(family)
        print(family, {kind: text for kind, text in result.items() if text != "equal"} or "equal", flush=True)
        cells = [result[kind].partition(":")[0] for kind in ("ep", "tp", "pp", "files")]
        rows.append(f"| {' | '.join([family, *cells, whole_under_tp(family)])} |\n")
        reasons += [f"- {family}: {result['all'].removeprefix('refused: ')}\n"] * result["all"].startswith("refused")
    checked = [results[family] for family in moe if family in results]
    ep, combined, files = (sum(result[kind] == "equal" for result in checked) for kind in ("ep", "all", "files"))
    summary = f"Of {len(checked)} MoE families, equal: {ep} under EP, {combined} under all three, {files} via files."
    print(summary)
    if arguments.out:
        page = INTRODUCTION.format(version=transformers.__version__, summary=summary) + "".join(rows)
        arguments.out.write_text(page + "".join(["\n## Refusals\n\n", *reasons] if reasons else []))
    return int(any(text[0].isupper() for result in results.values() for text in result.values()))


if __name__ == "__main__":
    sys.exit(main())
