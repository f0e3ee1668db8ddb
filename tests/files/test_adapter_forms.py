"""The form of an exported adapter: what peft makes of it, the names that servers look for, and opening it again."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reference
import sennit
from data_cases import byte_tokenizer
from families import if_installed, ragged_batch, tiny_model
from runs import command, weights
from sennit.cli import main
from sennit.files.adapter_forms import FAMILIES
from sennit.files.adapter_serving import serving_of
from sennit.model.lora import add_lora
from sennit.model.lora.targets import choose_targets
from sennit.model.lora.wrapping import adopt
from sennit.probe.shrink import seeded_model
from shipped import small_config

IDS = ragged_batch(2, 9)["input_ids"]
FILE = "adapter_model.safetensors"


def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits.detach()


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def export(stock, folder, adapt=lambda model: add_lora(model, 3)):
    """Saves the base and an adapter that is not zero, in both Sennit's form and peft's. Returns its logits."""
    stock.save_pretrained(folder / "base")
    model = adapt(type(stock).from_pretrained(folder / "base"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(folder / "stacked")
    expected = logits(model)
    assert not torch.allclose(logits(stock), expected, atol=1e-3)
    sennit.parallelize(model, reference.sgd(model), balance="none").export(folder / "adapter")
    return expected


def in_peft(folder, kind):
    with warnings.catch_warnings():
        # peft only warns of a target that it cannot find.
        warnings.filterwarnings("error", module="peft")
        base = kind.from_pretrained(folder / "base")
        return peft.PeftModel.from_pretrained(base, folder / "adapter", strict_adapter_check="error")


def factors(folder):
    return {name: value for name, value in sennit.open_model(folder).named_parameters() if "lora_" in name}


def check_family(stock, folder):
    expected = export(stock, folder)
    assert_same_logits(logits(in_peft(folder, type(stock))), expected)
    copy = folder / "adapter/per-expert"
    assert copy.exists() == FAMILIES[stock.config.model_type].needs_stacks
    trained = factors(folder / "stacked")
    for exported in {folder / "adapter", copy if copy.exists() else folder / "adapter"}:
        torch.testing.assert_close(factors(exported), trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "subfolder", "gate", "width"),
    [
        ("qwen3_moe", "", "mlp.experts.7.gate_proj", 16),
        ("mixtral", "", "block_sparse_moe.experts.7.w1", 24),
        ("granitemoe", "per-expert", "block_sparse_moe.experts.7.gate_proj", 24),
        ("gpt_oss", "per-expert", "mlp.experts.7.gate_proj", 24),
    ],
)
def test_the_export_has_the_servers_names_and_loads_as_trained(family, subfolder, gate, width, tmp_path):
    check_family(tiny_model(family), tmp_path)
    tensors = weights(tmp_path / "adapter" / subfolder)
    a, b = (tensors[f"base_model.model.model.layers.1.{gate}.lora_{factor}.weight"] for factor in "AB")
    assert (a.shape, b.shape) == ((3, 32), (width, 3))
    assert sum(".experts." in key for key in tensors) == 2 * 8 * 3 * 2
    # SGLang makes a buffer for the last word of each target, and fails on a word that it does not know.
    config = json.loads((tmp_path / "adapter" / subfolder / "adapter_config.json").read_text())
    words = {name.rpartition(".")[2] for name in config["target_modules"]}
    assert words == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def test_interleaved_rows_go_to_gate_and_up_in_turn(tmp_path):
    export(tiny_model("gpt_oss"), tmp_path)
    path = "base_model.model.model.layers.0.mlp.experts"
    # peft's B is [out, rank * experts].
    stacked = weights(tmp_path / "stacked")[f"{path}.base_layer.lora_B.weight"].unflatten(1, (3, 8))
    split = weights(tmp_path / "adapter/per-expert")
    assert split[f"{path}.5.gate_proj.lora_B.weight"].equal(stacked[0::2, :, 5])
    assert split[f"{path}.5.up_proj.lora_B.weight"].equal(stacked[1::2, :, 5])


@pytest.mark.slow
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_every_family_of_the_table(family, tmp_path):
    check_family(seeded_model(small_config(family)), tmp_path)
    # Where the model's files have the experts one by one, the adapter has their very names.
    shipped = {key.removesuffix(".weight") for key in weights(tmp_path / "base") if ".experts.0." in key}
    adapted = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in weights(tmp_path / "adapter")}
    if not FAMILIES[family].needs_stacks:
        assert {key.split(".layers.")[1] for key in shipped} <= {key.split(".layers.")[1] for key in adapted}


@pytest.mark.parametrize(
    "settings",
    [
        # peft gives gate and up twice the rank here.
        {"target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]},
        {
            "target_modules": r".*\.(q|v)_proj",
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            "use_rslora": True,
            "rank_pattern": {"q_proj": 5},
        },
    ],
)
def test_patterns_become_one_rank_and_one_scale(settings, tmp_path):
    stock = tiny_model("qwen3_moe")
    expected = export(stock, tmp_path, lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)))
    assert_same_logits(logits(in_peft(tmp_path, type(stock))), expected)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert not (config["rank_pattern"] or config["alpha_pattern"] or config["use_rslora"])
    assert isinstance(config["target_modules"], list)
    assert {len(value) for key, value in weights(tmp_path / "adapter").items() if "lora_A" in key} == {config["r"]}


def test_both_forms_merge_and_so_does_a_per_expert_adapter_whose_gate_and_up_differ(tmp_path):
    stock = tiny_model("qwen3_moe")
    expected = export(stock, tmp_path)

    def merged(name):
        assert main(["export", str(tmp_path / name), str(tmp_path / "merged"), "--merge", "--overwrite"]) == 0
        return logits(type(stock).from_pretrained(tmp_path / "merged"))

    assert_same_logits(merged("stacked"), expected)
    assert_same_logits(merged("adapter"), expected)
    tensors = load_file(tmp_path / "adapter" / FILE)
    save_file({key: -it if "up_proj.lora_A" in key else it for key, it in tensors.items()}, tmp_path / "adapter" / FILE)
    assert_same_logits(merged("adapter"), logits(in_peft(tmp_path, type(stock))))

    for lost in ("experts.3.up_proj.lora_B", "o_proj.lora_B"):
        save_file({key: it for key, it in tensors.items() if lost not in key}, tmp_path / "adapter" / FILE)
        with pytest.raises(sennit.ModelError, match="does not fit"):
            sennit.open_model(tmp_path / "adapter")


def test_an_export_over_an_adapter_takes_its_per_expert_copy_away(tmp_path):
    export(tiny_model("granitemoe"), tmp_path)
    assert main(["export", str(tmp_path / "stacked"), str(tmp_path / "adapter"), "--merge", "--overwrite"]) == 0
    assert not list((tmp_path / "adapter").rglob("adapter_*"))


@pytest.mark.parametrize(
    ("family", "targets", "obstacle", "remark"),
    [
        ("qwen3_moe", [], "", ""),
        ("llama", [], "", ""),
        ("granitemoe", ["self_attn"], "", ""),
        ("granitemoe", [], "peft needs this family's experts stacked", "per-expert folder"),
        ("gpt_oss", [], "", "Give SGLang its per-expert folder"),
        ("mixtral", ["gate", "experts"], "a router", ""),
        ("mixtral", ["down_proj"], "only some of each expert's", ""),
        ("mixtral", ["k_proj"], "", "both q_proj and v_proj"),
        ("deepseek_v3", [], "kv_b_proj", ""),
        ("qwen2_moe", ["all-linear"], "", "no LoRA for shared_expert_gate"),
    ],
)
def test_what_the_servers_cannot_load_is_named(family, targets, obstacle, remark):
    model = tiny_model(family)
    adoption = adopt(add_lora(model, 2, targets=choose_targets(model, targets)))
    serving = serving_of(adoption.adapter, adoption.model)
    for expected, found in ((obstacle, serving.obstacles), (remark, serving.remarks)):
        assert len(found) == bool(expected) and expected in "".join(found)


def test_a_run_whose_adapter_cannot_be_served_says_so_and_writes_the_merged_model(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    tiny_model("qwen3_moe", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("A <knot> is tied, and a sennit is plaited. " * 4)
    run = tmp_path / "run"

    def train(*flags):
        assert main(command(tmp_path, run, "--lora-rank", "2", "--steps", "1", *flags)) == 0
        return capsys.readouterr().out

    said = train("--add-token", "<knot>")
    assert said.index("whole tensors, such as model.embed_tokens.weight") < said.index("The model is in")
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "merged")
    assert_same_logits(logits(merged), logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / "model")))
    assert len(transformers.AutoTokenizer.from_pretrained(run / "merged")) == len(tokenizer) + 1
    assert "already finished" in train("--add-token", "<knot>")

    # As if the run had been killed between its two exports.
    (run / "merged").rename(tmp_path / "own")
    assert "The merged model" in train("--add-token", "<knot>")
    assert "Serve:" not in train("--overwrite") and not (run / "merged").exists()

    # A folder of the user's own is never replaced.
    (run / "merged").mkdir()
    (run / "merged/notes.txt").write_text("Mine.")
    assert "is not this run's" in train("--overwrite", "--add-token", "<knot>")
    assert [path.name for path in (run / "merged").iterdir()] == ["notes.txt"]
