"""`sennit verify --served` against imitations of a server. tests/serving has the real ones.

The imitation of SGLang follows that server's source, and computes with stock transformers and peft.
"""

import base64
import copy
import json
import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
import transformers

from families import if_installed
from sennit.cli import main
from sennit.probe.shrink import seeded_model
from sennit.verification.served import check
from sennit.verification.served.servers import Continuation
from sennit.verification.served.streamed import StreamedModel
from served_cases import END, add_stop_token, change_template, tokenizer, verify, write_base, write_exports
from shipped import small_config

KEY = "sk-very/secret"
TOKENIZER = tokenizer()


@contextmanager
def serving(answer):
    """`answer(request, body)` gives what to send as JSON, or a status with chunks of bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(self, json.loads(body) if body else None)
            status, chunks = reply if isinstance(reply, tuple) else (200, [json.dumps(reply).encode()])
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                for chunk in chunks:
                    self.wfile.write(chunk)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def sglang(base, adapted=None, shift_routes=0):
    """It has one base model, and perhaps one adapter, which is called "tuned"."""
    cards = [{"id": "base", "root": "base", "parent": None, "owned_by": "sglang"}]
    cards += [{"id": "tuned", "root": "elsewhere", "parent": "base", "owned_by": "sglang"}] * bool(adapted)

    @torch.no_grad()
    def generate(body):
        model = adapted if body.get("lora_path") == "tuned" else base
        sampling = body["sampling_params"]
        ids = list(body["input_ids"])
        details = {"output_token_logprobs": [], "output_top_logprobs": []}
        for _ in range(sampling["max_new_tokens"]):
            output = model(input_ids=torch.tensor([ids]), output_router_logits=True)
            log_probs = output.logits[0, -1].float().log_softmax(-1)
            ids.append(int(next(iter(sampling.get("logit_bias", ())), log_probs.argmax())))
            details["output_token_logprobs"].append([log_probs[ids[-1]].item(), ids[-1], None])
            likeliest = log_probs.topk(5).indices.tolist()
            details["output_top_logprobs"].append([[log_probs[token].item(), token, None] for token in likeliest])
            if ids[-1] == END and not sampling.get("ignore_eos"):
                break
        if body.get("return_routed_experts"):
            routes = (torch.stack(output.router_logits, dim=1).topk(2).indices + shift_routes) % 8
            details["routed_experts"] = base64.b64encode(routes.int().numpy().tobytes()).decode()
        return {"meta_info": details}

    def answer(request, body):
        if request.path == "/tokenize":
            rendered = TOKENIZER.apply_chat_template(body["messages"], add_generation_prompt=True)
            return {"tokens": rendered["input_ids"]}
        fixed = {"/v1/models": {"data": cards}, "/server_info": {"enable_return_routed_experts": True}}
        return fixed.get(request.path) or generate(body)

    return answer


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(check, "NEW_TOKENS", 6)
    monkeypatch.setattr(check, "PROMPTS", check.PROMPTS[:4])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_base("mixtral", folder, hidden_size=32, head_dim=8)
    write_exports(folder, rate=1e-2)
    return folder


def load(folder, name="base"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name)


def adapted(folder):
    return peft.PeftModel.from_pretrained(load(folder), folder / "adapter")


def test_the_right_adapter_is_equal_and_the_text_says_so(folder, capsys):
    with serving(sglang(load(folder), adapted(folder))) as url:
        assert main(["verify", str(folder / "adapter"), "--served", f"{url}/v1/"]) == 0
    said = capsys.readouterr().out
    assert "SGLang serves 'tuned'" in said and "0.0% of the routers' choices" in said and "Verdict: equal." in said


def test_each_mistake_is_named(folder, tmp_path, capsys):
    base = load(folder)
    with serving(sglang(base)) as url:
        assert verify(capsys, folder / "adapter", url)["causes"] == ["base model"]
        assert verify(capsys, folder / "merged", url)["causes"] == ["other weights"]
    partly = load(folder, "merged")
    partly.load_state_dict({name: it for name, it in base.state_dict().items() if ".experts." in name}, strict=False)
    with serving(sglang(base, partly)) as url:
        assert verify(capsys, folder / "adapter", url)["causes"] == ["experts left out"]
    export = shutil.copytree(folder / "merged", tmp_path / "merged")
    add_stop_token(export)
    change_template(export)
    with serving(sglang(load(folder, "merged"), shift_routes=1)) as url:
        assert verify(capsys, export, url)["causes"] == ["routes", "chat template", "stop token"]


def test_a_stop_token_that_only_the_template_has_is_missed_too(folder, tmp_path, capsys):
    export = shutil.copytree(folder / "merged", tmp_path / "merged")
    (export / "chat_template.jinja").write_text(TOKENIZER.chat_template.replace("<e>", "<done>"))
    with serving(sglang(load(folder, "merged"))) as url:
        template, stop = verify(capsys, export, url)["findings"]
    assert "has '<e>" in template["explanation"] and "past token 257, '<done>'" in stop["explanation"]


def test_a_runs_whole_model_is_compared_with_the_model_that_it_began_from(folder, tmp_path, capsys):
    shutil.copytree(folder / "merged", tmp_path / "model")
    (tmp_path / "options.toml").write_text(f"model = {json.dumps(str(folder / 'base'))}")
    with serving(sglang(load(folder))) as url:
        assert verify(capsys, tmp_path / "model", url)["causes"] == ["base model"]


def test_bf16_is_rounding_unless_the_server_is_said_to_be_in_fp32(folder, capsys):
    with serving(sglang(load(folder, "merged").bfloat16())) as url:
        assert verify(capsys, folder / "adapter", url)["verdict"] == "equal within rounding"
        assert verify(capsys, folder / "adapter", url, "--served-bits", 32)["causes"] == ["other weights"]


def test_an_adapter_that_rounding_hides_is_not_vouched_for_in_silence(folder, tmp_path, capsys):
    shutil.copytree(folder / "base", tmp_path / "base")
    write_exports(tmp_path, rate=1e-7)
    with serving(sglang(load(folder).bfloat16())) as url:
        verdict = verify(capsys, tmp_path / "adapter", url)
    assert "rounding hides any difference" in "".join(verdict["checked"])


def test_only_one_block_has_values_at_a_time(folder):
    streamed = StreamedModel(str(folder / "merged"), trust_remote_code=False)
    layers = streamed.model.model.layers
    loaded = []
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: loaded.append([not it.mlp.experts.down_proj.is_meta for it in layers])
        )
    streamed.predict([Continuation([1, 2], [3], [{3: 0.0}])])
    assert loaded == [[True, False], [False, True]]
    assert all(parameter.is_meta for parameter in streamed.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("family", if_installed("gpt_oss", "deepseek_v3", "qwen3_5_moe", "llama4", "nemotron_h"))
def test_a_streamed_adapter_gives_the_engines_log_probs_in_other_families(family, tmp_path):
    seeded_model(small_config(family)).save_pretrained(tmp_path / "base")
    engine = write_exports(tmp_path, rate=1e-2)
    ids = torch.arange(3, 15)[None]
    expected = engine.predict({"input_ids": ids})[0, 3:-1].log_softmax(-1)
    every_token = dict.fromkeys(range(expected.shape[1]), 0.0)
    continuations = [Continuation(ids[0, :4].tolist(), ids[0, 4:].tolist(), [every_token] * len(expected))]
    streamed = StreamedModel(str(tmp_path / "adapter"), trust_remote_code=False)
    errors = {
        bits: (torch.stack(streamed.predict(continuations, bits).log_probs) - expected).abs() for bits in (32, 16, 4)
    }
    assert errors[32].max() < 1e-4
    assert errors[32].median() < errors[16].median() < errors[4].median() < 1


def error_of(capsys, folder, url, *flags, status=1):
    assert main(["verify", str(folder / "merged"), "--served", url, *flags]) == status
    out, err = capsys.readouterr()
    assert not out and "secret" not in err
    return err.splitlines()[-1]


def trickle():
    for _ in range(100):
        time.sleep(0.05)
        yield b" "


MODELS = {"data": [{"id": "m", "owned_by": "vllm"}]}
CHOICE = {"token_ids": [5], "logprobs": {"top_logprobs": [{"token_id:5": -0.5}]}}


def completing(**changes):
    choice = copy.deepcopy(CHOICE) | changes
    return lambda request, _: MODELS if request.path == "/v1/models" else {"choices": [choice]}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda *_: time.sleep(1), "raise --timeout"),
        (lambda *_: (200, trickle()), "raise --timeout"),
        (lambda *_: (200, [b"<html>\x1b[2J\xff"]), "it is not JSON: <html>[2J"),
        (lambda *_: [1, 2], "makes no sense"),
        (lambda *_: {"data": []}, "lists no model"),
        (lambda *_: {"data": [{"id": "m", "owned_by": KEY}]}, "lists models of [key]"),
        (lambda *_: (302, []), "the address that it redirects to"),
        (lambda *_: (401, [KEY.encode()]), "Check the key in SENNIT_API_KEY"),
        (lambda request, _: (500, [request.headers["Authorization"].encode()]), "status 500: Bearer [key]"),
        (lambda *_: MODELS, "it has no field 'choices'"),
        (completing(token_ids=[]), "it has 0 tokens"),
        (completing(token_ids=["five"]), "not token ids"),
        (completing(logprobs=None), "makes no sense"),
        (completing(logprobs={"top_logprobs": [{"token_id:5": float("nan")}]}), "nan is not a log-probability"),
        (completing(routed_experts="AAAA"), "makes no sense"),
    ],
)
def test_a_server_that_is_slow_or_speaks_nonsense_gets_a_clear_error(folder, answer, message, monkeypatch, capsys):
    monkeypatch.setenv("SENNIT_API_KEY", KEY)
    with serving(answer) as url:
        timeout = "0.2" if "timeout" in message else "60"
        assert message in error_of(capsys, folder, url, "--timeout", timeout)


def test_a_server_that_is_down_gets_a_clear_error(folder, capsys):
    # The port is ours, and nothing listens on it.
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "that the server is running" in error_of(capsys, folder, f"http://127.0.0.1:{unused.getsockname()[1]}")


def test_mistakes_in_the_command_are_refused(folder, monkeypatch, capsys):
    with serving(lambda *_: {"data": [{"id": name, "owned_by": "vllm"} for name in ("one", "two")]}) as url:
        assert "has the models one, two" in error_of(capsys, folder, url, status=2)
        assert "Leave out --nproc" in error_of(capsys, folder, url, "--ep", "2", status=2)
        assert "timeout=0" in error_of(capsys, folder, url, "--timeout", "0", status=2)
        assert "needs http://" in error_of(capsys, folder, url.removeprefix("http://"), status=2)
        assert "has a user" in error_of(capsys, folder, url.replace("//", "//me:secret@"), status=2)
        monkeypatch.setenv("SENNIT_API_KEY", "a\nsecret")
        assert "cannot hold" in error_of(capsys, folder, url, status=2)
    assert main(["verify", str(folder / "merged")]) == 2 and "Give --nproc" in capsys.readouterr().err
