"""`sennit verify --served` against the real llama.cpp, in fp32 and quantized, with each mistake planted.

Packages of llama.cpp leave out its converter. So the GGUF files of a tiny Qwen3-MoE are written here, from an export's
own files.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from real_servers import llama_cpp, rig

from runs import weights
from served_cases import END, OTHER_TEMPLATE, add_stop_token, tokenizer, verify, write_base, write_exports

SERVER = shutil.which("llama-server", path=os.environ.get("SENNIT_LLAMA_CPP"))
pytestmark = [
    pytest.mark.serving,
    pytest.mark.skipif(not SERVER, reason="llama-server is neither on the path nor in SENNIT_LLAMA_CPP"),
]
IN_FP32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def write_gguf(file, config, tensors):
    sys.path.append(str(rig() / "gguf"))
    import gguf

    writer = gguf.GGUFWriter(file, "qwen3moe")
    layers = config["num_hidden_layers"]
    experts = config["num_local_experts"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])

    tokens = tokenizer().convert_ids_to_tokens(range(config["vocab_size"]))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * END + [gguf.TokenType.CONTROL] * (len(tokens) - END))
    # There has to be a merge. This one is of a byte that no UTF-8 text has.
    writer.add_token_merges(["ÿ ÿ"])
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer().chat_template)

    tensors = dict(tensors)
    for layer in range(layers):
        for projection in ("gate_proj", "up_proj", "down_proj"):
            path = f"model.layers.{layer}.mlp.experts"
            matrices = [tensors.pop(f"{path}.{expert}.{projection}.weight") for expert in range(experts)]
            tensors[f"{path}.{projection}.weight"] = torch.stack(matrices)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, layers)
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    # llama.cpp always normalizes this family's routing weights, as its real models do.
    write_base("qwen3_moe", folder, norm_topk_prob=True)
    write_exports(folder, rate=1e-2)
    config = json.loads((folder / "merged/config.json").read_text())
    base, merged = weights(folder / "base"), weights(folder / "merged")
    partly = merged | {name: tensor for name, tensor in base.items() if ".experts." in name}
    for name, tensors in {"base": base, "merged": merged, "partly": partly}.items():
        write_gguf(folder / f"{name}.gguf", config, tensors)
    return folder


def quantize(file, kind):
    out = file.with_name(f"{file.stem}-{kind}.gguf")
    program = SERVER.removesuffix("server") + "quantize"
    subprocess.run([program, file, out, kind, "1"], check=True, capture_output=True, timeout=300)
    return out


def test_fp32_is_equal(folder, capsys):
    with llama_cpp(SERVER, folder / "merged.gguf", *IN_FP32) as url:
        for export in ("merged", "adapter"):
            verdict = verify(capsys, folder / export, url)
            with capsys.disabled():
                print(export, verdict)
            assert verdict["verdict"] == "equal"
            assert verdict["checked"] == [
                "The chat template gives the same tokens.",
                "The server stops at token 256, '<e>'.",
            ]


def verify_quantized(capsys, folder, served, kind, bits):
    with llama_cpp(SERVER, quantize(folder / f"{served}.gguf", kind)) as url:
        verdict = verify(capsys, folder / "merged", url, "--base", folder / "base", "--served-bits", bits)
    with capsys.disabled():
        print(kind, served, verdict)
    return verdict


@pytest.mark.parametrize(("kind", "bits"), [("BF16", 16), ("Q8_0", 8), ("Q4_0", 4)])
def test_rounding_passes_and_the_base_model_is_named(folder, kind, bits, capsys):
    assert verify_quantized(capsys, folder, "merged", kind, bits)["verdict"] == "equal within rounding"
    assert verify_quantized(capsys, folder, "base", kind, bits)["causes"] == ["base model"]


@pytest.mark.parametrize(("kind", "bits"), [("BF16", 16), ("Q8_0", 8)])
def test_experts_that_are_left_out_are_named(folder, kind, bits, capsys):
    assert verify_quantized(capsys, folder, "partly", kind, bits)["causes"] == ["experts left out"]


def test_four_bits_hide_the_experts_small_update_and_the_verdict_says_so(folder, capsys):
    verdict = verify_quantized(capsys, folder, "partly", "Q4_0", 4)
    assert "rounding hides any difference" in verdict["checked"][0] and "experts" in verdict["checked"][0]


def test_four_bits_do_not_pass_for_sixteen(folder, capsys):
    assert verify_quantized(capsys, folder, "merged", "Q4_0", 16)["causes"] == ["other weights"]


def test_another_template_and_a_missing_stop_token_are_named(folder, tmp_path, capsys):
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    with llama_cpp(SERVER, folder / "merged.gguf", "--chat-template-file", tmp_path / "other.jinja") as url:
        assert verify(capsys, folder / "merged", url)["causes"] == ["chat template"]
    export = shutil.copytree(folder / "merged", tmp_path / "merged")
    add_stop_token(export)
    with llama_cpp(SERVER, folder / "merged.gguf") as url:
        assert verify(capsys, export, url)["causes"] == ["stop token"]
    # The finding's advice works.
    with llama_cpp(SERVER, folder / "merged.gguf", "--override-kv", "tokenizer.ggml.eot_token_id=int:257") as url:
        assert verify(capsys, export, url)["causes"] == []
