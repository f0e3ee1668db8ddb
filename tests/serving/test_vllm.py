"""The real vLLM serves our exports as they were trained, and `sennit verify --served` names what is planted in it."""

import shutil

import httpx
import pytest
import torch
from real_servers import vllm
from safetensors.torch import load_file, save_file

from served_cases import add_stop_token, change_template, verify, write_base, write_exports

pytestmark = pytest.mark.serving
FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {},
    "granitemoe": {"attention_multiplier": 0.125},
    "olmoe": {"num_key_value_heads": 4},
}


def assert_gives_the_engines_log_probs(url, name, engine):
    """This asks the engine that trained, and uses nothing of `verify`."""
    ids = torch.randint(256, (1, 40), generator=torch.Generator().manual_seed(1))
    body = {"model": name, "prompt": ids[0].tolist(), "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    answer = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False).raise_for_status().json()
    steps = answer["choices"][0]["prompt_logprobs"][1:]
    served = torch.tensor([step[str(token)]["logprob"] for step, token in zip(steps, body["prompt"][1:], strict=True)])
    batch = {"input_ids": ids, "labels": ids}
    assert (served - engine.log_probs(batch, adapters=False)[0, 1:]).abs().max() > 0.05
    difference = (served - engine.log_probs(batch)[0, 1:]).abs().max().item()
    assert difference < 1e-4
    return difference


def without_experts(adapter, copy):
    shutil.copytree(adapter, copy)
    tensors = load_file(copy / "adapter_model.safetensors")
    save_file({key: it for key, it in tensors.items() if ".experts." not in key}, copy / "adapter_model.safetensors")
    return copy


def show(capsys, *words):
    with capsys.disabled():
        print(*words)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_is_served_as_trained_and_each_mistake_is_named(family, tmp_path, capsys):
    write_base(family, tmp_path, **FAMILIES[family])
    engine = write_exports(tmp_path, rate=1e-2)
    export = tmp_path / "adapter"
    # peft can read Granite's experts only stacked, so the servers get a copy.
    served = export / "per-expert" if family == "granitemoe" else export
    adapters = {"tuned": served, "partly": without_experts(served, tmp_path / "partly")}
    with vllm(tmp_path / "base", adapters) as url:
        difference = assert_gives_the_engines_log_probs(url, "tuned", engine)
        verdict = verify(capsys, export, url)
        show(capsys, family, "adapter:", difference, verdict)
        assert (verdict["verdict"], verdict["name"]) == ("equal", "tuned")
        assert verify(capsys, export, url, "--served-name", "whole")["causes"] == ["base model"]
        assert verify(capsys, export, url, "--served-name", "partly")["causes"] == ["experts left out"]
        add_stop_token(export)
        assert verify(capsys, export, url)["causes"] == ["stop token"]
        (export / "generation_config.json").unlink()
        change_template(export)
        assert verify(capsys, export, url)["causes"] == ["chat template"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merged_model_is_served_as_trained(family, tmp_path, capsys):
    write_base(family, tmp_path, **FAMILIES[family])
    engine = write_exports(tmp_path, rate=1e-2)
    add_stop_token(tmp_path / "merged")
    with vllm(tmp_path / "merged") as url:
        difference = assert_gives_the_engines_log_probs(url, "whole", engine)
        verdict = verify(capsys, tmp_path / "merged", url)
    show(capsys, family, "merged:", difference, verdict)
    assert verdict["verdict"] == "equal"
    assert sum("The server stops at" in line for line in verdict["checked"]) == 2


def test_routes_are_compared_past_a_dense_layer(tmp_path, capsys):
    write_base("qwen3_moe", tmp_path, num_hidden_layers=3, mlp_only_layers=[0])
    write_exports(tmp_path)
    with vllm(tmp_path / "merged", routes=True) as url:
        verdict = verify(capsys, tmp_path / "merged", url, "--prompt", "Ahoy!", "--timeout", 600)
    show(capsys, "routes:", verdict)
    assert (verdict["verdict"], verdict["other_routes"]) == ("equal", 0)


def test_bf16_is_rounding_and_does_not_hide_a_mistake(tmp_path, capsys):
    write_base("qwen3_moe", tmp_path)
    write_exports(tmp_path)
    export = tmp_path / "adapter"
    adapters = {"tuned": export, "partly": without_experts(export, tmp_path / "partly")}
    with vllm(tmp_path / "base", adapters, dtype="bfloat16") as url:
        verdict = verify(capsys, export, url)
        show(capsys, "bf16:", verdict)
        assert verdict["verdict"] == "equal within rounding"
        assert verify(capsys, export, url, "--served-bits", 32)["causes"] == ["other weights"]
        assert verify(capsys, export, url, "--served-name", "whole")["causes"] == ["base model"]
        assert verify(capsys, export, url, "--served-name", "partly")["causes"] == ["experts left out"]
