"""Checks every MoE family of the installed transformers, and the common dense ones. `make models` writes the table."""

import argparse
import copy
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import reference
import sennit
from installed_families import UNCHECKED, moe_families, multimodal_moe_families, sample_config
from packed import assert_documents_equal, packed_batches
from sennit.core.launch import run_ranks, start_server
from sennit.model.building.from_config import build_model
from sennit.options import Options
from sennit.parallel.tensor.plan import plan_splits
from sennit.probe.documents import DocumentTrials
from sennit.probe.shrink import seeded_model, shrink
from sennit.verification.alone import sgd
from sennit.verification.compare import Trial, run_trial
from sennit.verification.samples import ragged_batch, without_randomness
from shipped import RELEASES, write_release
from shipped_checks import check_command, check_export, check_gradients
from trees import tree_batch

DENSE = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt2", "bert"]
MULTIMODAL = [name + "+vision" * (name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) for name in multimodal_moe_families()]
"""With "+vision", a family that also has a class for text alone is built as its multimodal one."""
COLUMNS = ["ep", "tp-pp", "cp", "shared", "gpu", "files"]
MAGNIFIES = "The shrunk Gemma-4 magnifies rounding so much that a check can be [ill-conditioned](verify.md)."
EXCEPTIONS = {
    "gemma4": (["ep", "all", "tp", "pp", "cp", "gpu"], "ILL-CONDITIONED", MAGNIFIES),
    "gemma4_text": (["ep", "all", "tp", "pp", "cp", "gpu"], "ILL-CONDITIONED", MAGNIFIES),
    "phimoe": (
        ["gpu"],
        "DIFFERENT",
        "Its choices of experts cannot be pinned, so one can flip in bf16, and a router's gradient then differs.",
    ),
    "muse_spark": (
        ["gpu"],
        "DIFFERENT",
        "In bf16 its gradient's norm [can miss the bound](verify.md#in-16-bits). Over ten batches, the root mean "
        "square of that error is 1.7% in Sennit, and 2.3% in the unmodified model.",
    ),
}
"""By the family: the columns, an outcome that follows the processor's rounding, and why. Any other failure counts."""
BATCH = ragged_batch(3, 11, 100)
INTRODUCTION = """# Models

`make models` writes this page. It takes each causal language model of transformers {version} that has the shared
experts interface, then the multimodal MoE ones and some dense ones, and shrinks it as
[`sennit verify`](verify.md) does. All ran on the CPU, on text alone, and in fp32 unless the column says otherwise.

- **EP**: equal to one process with `ep=2` on 2 ranks. For a dense model, with ZeRO 1 alone.
- **TP** and **PP**: equal with `ep=2, tp=2, pp=2` on 4 ranks. Where that is refused, each is tried without the other.
- **CP**: equal with `cp=2, ep=2` on 2 ranks, on padded rows whose length is odd.
- **Packed**: in the same layout, packed rows give each document's own loss and gradients.
- **Shared**: with `ep=2`, rows that [share their prefixes](prefixes.md) give the loss and gradients of the rows alone.
  Where it says apart, the family's trial has denied it, and its rows run as they were given.
- **GPU defaults**: in bf16 with `zero=1` on 2 ranks, each with three micro-batches, it is
  [within rounding](verify.md#in-16-bits) of one process. The figures are the error that came closest to its
  bound, and that bound. These are a GPU's settings, not a GPU.
- **Files**: saved, opened with `open_model`, trained for a step on 2 ranks and exported. `from_pretrained` then gives
  the engine's logits.
- **Whole under TP**: the modules that each TP rank holds and runs whole. The result is the same.
- **Mixers**: the modules that [get whole rows under `cp`](long-rows.md#mixers), one document at a time.

{summary}

| family | EP | TP | PP | CP | packed | shared | GPU defaults | files | whole under TP | mixers |
|---|---|---|---|---|---|---|---|---|---|---|
"""
SHIPPED = """
## As their makers ship them

These are tiny random models whose files have a release's structure: names, stacking, types, formats, extra tensors and
side files. No real release of theirs has been run.

- **Full** and **LoRA**: `sennit train --ep 2` runs and its loss falls. On 2 ranks the gradients equal those of the
  stock model with the dequantized values.
- **Export**: with no weight changed, the `"source"` export has every side file, and every tensor bit for bit under its
  name. Of a quantized release it has the dequantized values, rounded to bf16.

| release | weights | full | LoRA | export |
|---|---|---|---|---|
"""


def check_release(release: str) -> list[str]:
    """Raises if anything differs."""
    with tempfile.TemporaryDirectory() as name:
        stock = write_release(release, folder := Path(name, "release"))
        for lora in (False, True):
            check_gradients(folder, stock, lora)
            check_command(folder, Path(name), lora)
        check_export(release, folder, stock, Path(name))
    return [release, RELEASES[release][1], "equal", "equal", "equal"]


def small_config(family: str) -> transformers.PreTrainedConfig:
    name, _, vision = family.partition("+")
    config = sample_config(name)
    if vision:
        config.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name]]
    return shrink(config, ep=2, tp=2, layers=2)


def compare(config: transformers.PreTrainedConfig, ranks: int, batch: dict = BATCH, **options: object) -> str:
    make = partial(seeded_model, config)
    trial = Trial("", make, make, [batch], Options(clip=1.0, **options), {})
    try:
        verdict = run_ranks(run_trial, ranks, trial, timeout=300, on_cpu=True)[0]
    except (sennit.ModelError, sennit.LayoutError) as error:
        return f"refused: {error}"
    except sennit.RankError as error:
        return f"CRASHED: {error}"
    closest = max(verdict.rows, key=lambda row: row.excess)
    if not verdict:
        return f"{verdict.outcome.upper()}: {verdict}"
    return f"passes, {closest.error:.1%} of {closest.tolerance:.1%}" if "precision" in options else "equal"


def quiet_model(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    return without_randomness(seeded_model(config))


def packed(config: transformers.PreTrainedConfig, ep: int) -> str:
    try:
        assert_documents_equal(partial(quiet_model, config), 2, packed_batches()[:1], cp=2, ep=ep)
    except (AssertionError, sennit.SennitError) as error:
        return f"DIFFERENT: {error}"
    return "equal"


def train_on_tree(config: transformers.PreTrainedConfig, ep: int) -> str:
    model, alone, batch = quiet_model(config), quiet_model(config), tree_batch(0)
    engine = sennit.parallelize(model, reference.sgd(model), ep=ep, balance="none")
    report = engine.forward_backward(batch)
    if not report.shared_tokens:
        return "apart"
    gradients = engine.full_gradients()
    if engine.rank == 0:
        (expected,) = reference.train(alone, reference.sgd(alone), [batch], balanced=False)
        assert abs(report.loss - expected.loss) <= 1e-5 * expected.loss
        reference.assert_equal_tensors(gradients, expected.gradients)
    return "equal"


def shared(config: transformers.PreTrainedConfig, ep: int) -> str:
    try:
        return run_ranks(train_on_tree, 2, config, ep, timeout=300, on_cpu=True)[0]
    except sennit.SennitError as error:
        return f"DIFFERENT: {error}"


def mixers(config: transformers.PreTrainedConfig) -> str:
    found = DocumentTrials(build_model(copy.deepcopy(config), False, {})).packing
    return ", ".join(sorted({f"`{mixer.name}`" for mixer in found.evidence.values()})) if found else ""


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
            logits = run_ranks(step_and_export, 2, folder, ep, timeout=300, on_cpu=True)[0]
        except sennit.SennitError as error:
            return f"CRASHED: {error}"
        for part, ours in zip(("saved", "exported"), logits, strict=True):
            stock = type(model).from_pretrained(folder / part, experts_implementation="eager")
            theirs = stock(BATCH["input_ids"], attention_mask=BATCH["attention_mask"], use_cache=False).logits
            is_token = BATCH["attention_mask"] == 1
            if not (ours - theirs)[is_token].norm() <= 2e-4 * theirs[is_token].norm():
                return f"DIFFERENT: the logits of the {part} model"
        return "equal" if not torch.equal(*logits) else "DIFFERENT: the step changed nothing"


def check_family(config: transformers.PreTrainedConfig, ep: int, columns: list[str]) -> dict[str, str]:
    results = {}
    if "ep" in columns:
        results["ep"] = compare(config, 2, ep=ep)
    if "tp-pp" in columns:
        results["all"] = compare(config, 4, ep=ep, tp=2, pp=2)
        is_refused = results["all"].startswith("refused")
        results["tp"] = compare(config, 2, ep=ep, tp=2) if is_refused else results["all"]
        results["pp"] = compare(config, 2, pp=2) if is_refused else results["all"]
    if "cp" in columns:
        results["cp"] = compare(config, 2, ep=ep, cp=2)
        results["packed"] = results["cp"] if results["cp"].startswith("refused") else packed(config, ep)
    if "shared" in columns:
        results["shared"] = shared(config, ep)
    if "gpu" in columns:
        outcome = compare(config, 2, ragged_batch(6, 11, 100), precision="bf16", zero=1, micro_batch=1)
        results["gpu"] = outcome.replace("refused", "REFUSED", 1)
    if "files" in columns:
        results["files"] = round_trip(config, ep)
    return results


def with_exceptions(family: str, results: dict[str, str]) -> dict[str, str]:
    columns, outcome, reason = EXCEPTIONS.get(family, ([], "", ""))
    for column in columns:
        if results.get(column, "").startswith(outcome):
            results[column] = f"not shown: {reason}"
    return results


def whole_under_tp(config: transformers.PreTrainedConfig) -> str:
    try:
        paths = plan_splits(seeded_model(config), 2, None).replicated
    except sennit.LayoutError:
        return ""
    towers = [path for path in paths if re.search("vis(ion|ual)|audio|projector", path)]
    names = {f"`{re.split(r'[.][0-9]+[.]', path, maxsplit=1)[-1]}`" for path in paths if path not in towers}
    return ", ".join(sorted(names) + ["the image and sound towers"] * bool(towers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default all")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS, help="by default all")
    choice.add_argument("--out", type=Path, help="where to write the table")
    arguments, moe = parser.parse_args(), moe_families()
    families = arguments.families or [*moe, *MULTIMODAL, *DENSE]
    # Imported once in the server, and not by each rank of each check.
    modules = [model_type_to_module_name(family.partition("+")[0]) for family in families]
    start_server(
        ["sennit.verification", "packed", *(f"transformers.models.{name}.modeling_{name}" for name in modules)]
    )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results, rows, reasons = {}, [], []
    for family in families:
        config = small_config(family)
        result = with_exceptions(family, check_family(config, 1 if family in DENSE else 2, arguments.columns))
        results[family] = result
        print(family, {kind: text for kind, text in result.items() if text != "equal"} or "equal", flush=True)
        if arguments.out:
            cells = [result[kind].partition(":")[0] for kind in ("ep", "tp", "pp", "cp", "packed", *COLUMNS[3:])]
            rows.append(f"| {' | '.join([family, *cells, whole_under_tp(config), mixers(config)])} |\n")
            outcomes = dict.fromkeys(result[kind] for kind in ("ep", "all", "cp", "gpu"))
            explained = (text for text in outcomes if text.startswith(("refused", "not")))
            reasons += [f"- {family}: {text.partition(': ')[2]}\n" for text in explained]
    checked = [results[family] for family in moe if family in results]
    labels = {"ep": "under EP", "all": "under EP, TP and PP", "cp": "under CP", "packed": "packed"}
    labels |= {"shared": "with shared prefixes", "gpu": "with a GPU's defaults", "files": "via files"}
    counts = [
        f"{sum(each[kind].startswith(('equal', 'passes')) for each in checked)} {label}"
        for kind, label in labels.items()
        if kind in result
    ]
    summary = f"Of {len(checked)} MoE families, these pass: {', '.join(counts)}."
    print(summary)
    if arguments.out:
        page = INTRODUCTION.format(version=transformers.__version__, summary=summary) + "".join(rows)
        page += "".join(["\n## Refusals and exceptions\n\n", *reasons] if reasons else [])
        page += "\n" + " ".join(f"`{name}` is not checked: {why}." for name, why in UNCHECKED.items()) + "\n"
        page += SHIPPED + "".join(f"| {' | '.join(check_release(release))} |\n" for release in RELEASES)
        arguments.out.write_text(page)
    return int(any(text[0].isupper() for result in results.values() for text in result.values()))


if __name__ == "__main__":
    sys.exit(main())
