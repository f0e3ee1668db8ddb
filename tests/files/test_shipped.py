"""Models as their makers ship them, in and out."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reference
import sennit
from families import ragged_batch, tiny_model
from harness import on_ranks
from runs import weights
from sennit.cli import main
from sennit.files import entries, reading
from sennit.files.opening import describe_files
from shipped import RELEASES, SETTINGS, write_release
from shipped_checks import check_command, check_export, check_gradients


@pytest.fixture(scope="module")
def release_of(tmp_path_factory):
    written = {}

    def find(release):
        if release not in written:
            folder = tmp_path_factory.mktemp("release")
            written[release] = folder, write_release(release, folder)
        return written[release]

    return find


def start(model, **options):
    return sennit.parallelize(model, reference.sgd(model), **options)


@pytest.mark.sweep(12)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("release", RELEASES)
def test_gradients_equal_the_stock_models_on_the_unpacked_values(release_of, release, lora):
    check_gradients(*release_of(release), lora)


@pytest.mark.sweep(9)
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("release", list(RELEASES)[::-1])
def test_the_command_trains_it(release_of, release, lora, tmp_path):
    check_command(release_of(release)[0], tmp_path, lora)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("release", RELEASES)
def test_the_export_stands_in_for_the_source(release_of, release, tmp_path):
    check_export(release, *release_of(release), tmp_path)


def read_in_small_chunks(folder, options):
    """The weights, and the elements of experts that this rank has read from the files."""
    reading.CHUNK_ELEMENTS, read, counts = 100, entries.Entry.read, []

    def counted(entry, rows=None):
        counts.append((values := read(entry, rows)).numel() * (".experts." in entry.key and "_shape" not in entry.key))
        return values

    entries.Entry.read = counted
    return start(sennit.open_model(folder), **options).full_parameters(), sum(counts)


@pytest.mark.parametrize("release", ["gpt-oss", "Qwen3-MoE FP8", "Kimi-K2.5", "Qwen3-VL-MoE"])
@pytest.mark.sweep(2)
def test_a_rank_reads_and_unpacks_only_its_own_part(release_of, release):
    folder, stock = release_of(release)
    whole = sum(tensor.numel() for key, tensor in weights(folder).items() if ".experts." in key and "_shape" not in key)
    for values, elements in on_ranks(read_in_small_chunks, 2, folder, {"ep": 2, "zero": 3}):
        torch.testing.assert_close(values, dict(stock.named_parameters()), rtol=0, atol=0)
        assert elements == whole / 2


@pytest.mark.parametrize(
    ("release", "scale"), [("gpt-oss", "_scales"), ("DeepSeek-V3", "_inv"), ("Kimi-K2.5", "_scale")]
)
def test_a_missing_scale_is_named(release_of, release, scale, tmp_path):
    shutil.copytree(release_of(release)[0], tmp_path, dirs_exist_ok=True)
    tensors = weights(tmp_path)
    del tensors[lost := max(key for key in tensors if key.endswith(scale))]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(sennit.ModelError, match=f"but not its {lost}"):
        sennit.open_model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq"}, "with gptq"),
        ({"quant_method": "fp8"}, "FP8 without weight_block_size"),
        (SETTINGS["INT4"] | {"format": "marlin-24"}, r"compressed-tensors \(marlin-24"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, settings, name):
    tiny_model("mixtral", quantization_config=settings).config.save_pretrained(tmp_path)
    for call in (sennit.open_model, lambda folder: sennit.verify(folder, nproc=1)):
        with pytest.raises(sennit.ModelError, match=name):
            call(tmp_path)


def test_verify_and_plan_take_a_quantized_model(release_of, capsys):
    folder = str(release_of("gpt-oss")[0])
    assert main(["verify", folder, "--nproc", "2", "--ep", "2", "--full"]) == 0
    assert main(["plan", folder, "--ranks", "1", "--memory", "1GiB", "--seq-len", "16"]) == 0
    assert "16-bit copy" not in capsys.readouterr().err


def test_the_summary_counts_unused_tensors_and_says_when_there_are_no_weights(release_of, tmp_path):
    folder, stock = release_of("GLM-4.5")
    extra = sum(f"layers.{stock.config.num_hidden_layers}." in key for key in weights(folder))
    assert f"do not train: {extra}, such as model.layers." in describe_files(sennit.open_model(folder))
    stock.config.save_pretrained(tmp_path)
    assert "random" in describe_files(sennit.open_model(tmp_path, from_scratch=True))


def test_overrides_reach_nested_configs_and_those_for_training_stay_out_of_the_export(release_of, tmp_path):
    folder = release_of("Qwen3-VL-MoE")[0]
    overrides = {"text_config.num_experts_per_tok": 3, "attention_dropout": 0.5, "text_config": {"use_cache": False}}
    model = sennit.open_model(folder, **overrides, **{"text_config.rope_parameters.rope_theta": 9.0})
    assert (model.config.text_config.attention_dropout, model.config.text_config.use_cache) == (0.5, False)
    (tmp_path / "README.md").write_text("The user's own.")
    start(model).export(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert [text[key] for key in ("num_experts_per_tok", "attention_dropout", "use_cache", "dtype")] == [
        3,
        0,
        True,
        "bfloat16",
    ]
    assert text["rope_parameters"]["rope_theta"] == 9 and (tmp_path / "README.md").read_text() == "The user's own."
    with pytest.raises(sennit.OptionError, match="nearest is 'attention_dropout'"):
        sennit.open_model(folder, **{"text_config.attention_droput": 0.5})


def test_files_that_the_config_names_are_carried_and_cut_layers_are_not(tmp_path):
    source = tmp_path / "source"
    tiny_model("mixtral", codec="codec.pt", others=["../secret", str(tmp_path / "secret")]).save_pretrained(source)
    for path in (source / "codec.pt", tmp_path / "secret"):
        path.write_text("Values.")
    start(sennit.open_model(source, num_hidden_layers=1)).export(source / "out")
    assert [path.name for path in (source / "out").rglob("*") if not path.name.endswith(("json", "tensors"))] == [
        "codec.pt"
    ]
    assert not any("layers.1." in key for key in weights(source / "out"))


def test_a_checkpoint_whose_source_is_gone_is_exported_with_a_warning(release_of, tmp_path, caplog):
    shutil.copytree(release_of("GLM-4.5")[0], tmp_path / "source")
    start(sennit.open_model(tmp_path / "source")).save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "source")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), "--dtype", "source"]) == 0
    assert "which is not here" in caplog.text and weights(tmp_path / "out")["lm_head.weight"].dtype == torch.bfloat16


def train_with_more_tokens(folder, options):
    model = sennit.open_model(folder / "source")
    model.resize_token_embeddings(66)
    engine = start(model, **options)
    first = engine.full_parameters()
    engine.step({key: rows + 5 * (key != "attention_mask") * (rows > 0) for key, rows in ragged_batch(4, 9).items()})
    engine.export(folder / "out")
    return first, engine.full_parameters()


@pytest.mark.parametrize(("is_tied", "options"), [(False, {"tp": 2}), (True, {"zero": 3})])
def test_tokens_can_be_added_to_an_opened_model(tmp_path, is_tied, options):
    (stock := tiny_model("mixtral", tie_word_embeddings=is_tied)).save_pretrained(tmp_path / "source")
    first, trained = on_ranks(train_with_more_tokens, 2, tmp_path, options)[0]
    for name, old in stock.named_parameters():
        new = old.mean(0).expand(5, -1) if len(old) == 61 else old[:0]
        torch.testing.assert_close(first[name], torch.cat([old, new]))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.named_parameters()), trained, rtol=0, atol=0)
    assert load_file(tmp_path / "source/model.safetensors")["model.embed_tokens.weight"].shape[0] == 61
