"""Weights get from files or a seed to the ranks, and from the ranks back to files, unchanged."""

import json
import re
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reference
import sennit
from families import CLASSES, MOE, awkward_batches, ragged_batch, tiny_config, tiny_model
from harness import on_ranks
from parity import record
from sennit.errors import ModelError, OptionError, StorageError
from sennit.files.entries import Entry

# The type in the files, the largest file, and whether the head is tied.
SAVINGS = {"plain": (torch.float32, "1GB", False), "sharded-bf16-tied": (torch.bfloat16, "8KB", True)}


def opened_engine(source, opening=None, **options):
    model = sennit.open_model(source, **opening or {})
    return sennit.parallelize(model, reference.sgd(model), **options)


def stored_tensors(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def load_strictly(folder, **keywords):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(problems.values()), problems
    return model


def assert_same_bits(got, expected):
    reference.assert_equal_tensors(got, expected, tolerance=0)


@pytest.fixture
def saved(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def round_trip(source, out):
    engine = opened_engine(source, ep=3, zero=3)
    loaded, steps = engine.full_parameters(), record(engine, awkward_batches())
    engine.export(out, "fp32")
    return loaded, steps, engine.predict(ragged_batch(3, 7))


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("family", MOE)
@pytest.mark.sweep(10)
def test_open_train_and_export(family, saving, tmp_path):
    (dtype, largest, tied), source, out = SAVINGS[saving], tmp_path / "in", tmp_path / "out"
    tiny_model(family, tie_word_embeddings=tied).to(dtype).save_pretrained(source, max_shard_size=largest)
    assert (len(list(source.glob("*.safetensors"))) > 1) == ("sharded" in saving)
    loaded, steps, logits = on_ranks(round_trip, 3, source, out)[-1]

    stock = load_strictly(source, dtype=torch.float32).train()
    assert_same_bits(loaded, dict(stock.named_parameters()))
    reference.assert_equal_steps(steps, reference.train(stock, reference.sgd(stock), awkward_batches()))

    exported = load_strictly(out)
    assert stored_tensors(out).keys() == stored_tensors(source).keys()
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == tied
    assert_same_bits(dict(exported.named_parameters()), steps[-1].weights)
    torch.testing.assert_close(exported(**ragged_batch(3, 7)).logits, logits)


def experts_read(source, ep):
    keys, read = [], Entry.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Entry, "read", lambda entry, *rows: keys.append(entry.key) or read(entry, *rows))
        model = sennit.open_model(source)
        assert not keys
        assert all(parameter.is_meta for parameter in model.parameters())
        sennit.parallelize(model, reference.sgd(model), ep=ep, zero=3)
    return sorted({int(found[1]) for key in keys if (found := re.search(r"experts\.(\d+)\.", key))})


@pytest.mark.parametrize(
    ("family", "ep", "expected"),
    [("mixtral", 3, [[0, 1, 2], [3, 4, 5], [6, 7]]), ("deepseek_v3", 2, [[0, 1], [4, 5], [2, 3], [6, 7]])],
)
def test_a_rank_reads_only_its_own_experts(family, ep, expected, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    assert on_ranks(experts_read, len(expected), tmp_path, ep) == expected


@pytest.mark.parametrize(("dtype", "expected"), [("bf16", torch.bfloat16), (torch.float16, torch.float16)])
def test_export_type_leaves_the_router_bias_in_fp32(dtype, expected, tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path / "in")
    sennit.parallelize(model, reference.sgd(model)).export(tmp_path / "out", dtype=dtype)
    exported = stored_tensors(tmp_path / "out")
    for name, tensor in stored_tensors(tmp_path / "in").items():
        wanted = tensor if "correction_bias" in name else tensor.to(expected)
        torch.testing.assert_close(exported[name], wanted, rtol=0, atol=0)
    assert load_strictly(tmp_path / "out").dtype == expected


def export_over_the_source(folder):
    engine = opened_engine(folder, ep=2)
    engine.step(ragged_batch(2, 5))
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(StorageError, match=r"already holds a model.*overwrite=True"):
        engine.export(folder)
    with pytest.raises(OptionError, match="int8"):
        engine.export(folder, torch.int8, overwrite=True)
    with pytest.raises(StorageError, match=r"notes\.txt"):
        engine.export(folder / "notes.txt")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    weights = engine.full_parameters()
    engine.export(folder, overwrite=True)
    return weights


def test_export_overwrites_only_when_asked(saved):
    (saved / "notes.txt").write_text("mine")
    weights = on_ranks(export_over_the_source, 2, saved)[0]
    assert_same_bits(dict(load_strictly(saved).named_parameters()), weights)
    assert (saved / "notes.txt").read_text() == "mine"
    assert not list(saved.glob(".*"))


def seeded_weights(source, seed=0, options=None):
    torch.manual_seed(torch.distributed.get_rank() + 1 if torch.distributed.is_initialized() else 0)
    return opened_engine(source, {"seed": seed, "from_scratch": True}, **options or {}).full_parameters()


def seeded_families(options):
    return {family: seeded_weights(tiny_config(family), 0, options) for family in MOE}


@pytest.mark.parametrize(("ranks", "ep", "zero"), [(3, 3, 0), (4, 2, 3)])
@pytest.mark.sweep(2)
def test_one_seed_gives_one_model_in_every_layout(ranks, ep, zero):
    for family, weights in on_ranks(seeded_families, ranks, {"ep": ep, "zero": zero})[-1].items():
        assert_same_bits(weights, seeded_weights(tiny_config(family)))


@pytest.mark.parametrize("family", MOE)
def test_seeded_weights_differ_and_are_drawn_as_the_family_draws_them(family, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    weights, other = (seeded_weights(tmp_path, seed=seed) for seed in (0, 1))
    torch.manual_seed(0)
    drawn = []
    for name, stock in CLASSES[family](tiny_config(family)).named_parameters():
        if stock.std() == 0:
            assert torch.equal(weights[name], stock), name
            continue
        assert not torch.equal(weights[name], other[name]), name
        drawn += list(weights[name]) if ".experts." in name else [weights[name]]
        if stock.numel() >= 256:
            assert weights[name].std().item() == pytest.approx(stock.std().item(), rel=0.25), name
    assert len({tuple(tensor.flatten()[-4:].tolist()) for tensor in drawn}) == len(drawn)


def tied_from_a_config(zero):
    engine = opened_engine(tiny_config("granitemoe", tie_word_embeddings=True), ep=2, zero=zero)
    first, steps = engine.full_parameters(), record(engine, awkward_batches())
    assert engine.model.lm_head.weight is engine.model.get_input_embeddings().weight
    return first, steps


@pytest.mark.parametrize("zero", range(4))
def test_tied_weights_stay_tied(zero):
    first, steps = on_ranks(tied_from_a_config, 2, zero)[1]
    stock = tiny_model("granitemoe", tie_word_embeddings=True)
    assert stock.load_state_dict(first, strict=False).missing_keys == ["lm_head.weight"]
    reference.assert_equal_steps(steps, reference.train(stock, reference.sgd(stock), awkward_batches()))


def test_a_config_that_ties_two_different_tensors_is_refused(saved):
    with pytest.raises(ModelError, match="tie_word_embeddings=False"):
        sennit.open_model(saved, tie_word_embeddings=True)


def test_overrides_reach_the_model_and_the_export(saved, tmp_path):
    engine = opened_engine(saved, {"num_experts_per_tok": 3, "attn_implementation": "eager"})
    assert engine.model.config._attn_implementation == "eager"
    engine.export(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["num_experts_per_tok"] == 3
    batch = ragged_batch(2, 6)
    torch.testing.assert_close(engine.predict(batch), load_strictly(saved, num_experts_per_tok=3)(**batch).logits)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"num_expert_per_tok": 1}, OptionError, "'num_expert_per_tok'.*nearest is 'num_experts_per_tok'"),
        ({"hidden_size": "wide"}, OptionError, "hidden_size"),
        ({"hidden_size": 64}, ModelError, "but the config says"),
        ({"num_local_experts": 4}, ModelError, "but the config says"),
        ({"num_hidden_layers": 3}, ModelError, r"have no model\.layers\.2"),
        ({"attn_implementation": "quick"}, ModelError, "quick"),
        ({"seed": -1}, OptionError, "seed=-1"),
    ],
)
def test_bad_overrides(saved, keywords, error, message):
    with pytest.raises(error, match=message):
        sennit.open_model(saved, **keywords)


def test_unknown_model(tmp_path):
    with pytest.raises(ModelError, match="Cannot find the model 'nobody/nothing'"):
        sennit.open_model("nobody/nothing", local_files_only=True, cache_dir=tmp_path)
    with pytest.raises(ModelError, match=r"config\.json"):
        sennit.open_model(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(ModelError, match="unheard_of"):
        sennit.open_model(tmp_path)
    with pytest.raises(ModelError, match="already built"):
        sennit.open_model(tiny_model("llama"))


def test_damaged_files_are_never_replaced_by_seeded_weights(saved):
    file = saved / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in tensors.items() if ".experts.7." not in name}, file)
    with pytest.raises(ModelError, match="experts"):
        sennit.open_model(saved)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match="cut short"):
        sennit.open_model(saved)
    file.rename(saved / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"only pytorch_model\.bin"):
        sennit.open_model(saved)


def test_quantized_or_misshapen_weights_are_refused_with_their_file(saved):
    file = saved / "model.safetensors"
    with pytest.raises(sennit.ModelError, match=r"model\.safetensors gives .* but the config says"):
        sennit.open_model(saved, hidden_size=64)
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, file)
    with pytest.raises(sennit.ModelError, match=r"model\.safetensors holds lm_head.weight as I8, and quantized"):
        sennit.open_model(saved)


def test_remote_code_runs_only_if_allowed(tmp_path):
    config = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for call in (sennit.open_model, partial(sennit.verify, nproc=1)):
        with pytest.raises(sennit.ModelError, match="--trust-remote-code"):
            call(tmp_path)
    assert not (tmp_path / "ran").exists()
