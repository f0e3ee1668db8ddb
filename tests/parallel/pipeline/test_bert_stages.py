"""The real BERT in two stages."""

import torch
import transformers

import reference
import sennit
from harness import on_ranks

BERT = "google-bert/bert-base-uncased"
TOKENS = torch.tensor([[101, 7592, 102], [101, 102, 0]])
BATCHES = [{"input_ids": TOKENS}, {"input_ids": TOKENS, "attention_mask": (TOKENS != 0).long()}]


def run_stage():
    model = sennit.open_model(BERT, architectures=["BertModel"])
    optimizer = reference.sgd(model)
    engine = sennit.parallelize(model, optimizer, pp=2, micro_batch=2)
    held = {id(parameter) for parameter in optimizer.param_groups[0]["params"]}
    parts = {name.split(".")[2 if "layer" in name else 0] for name, p in model.named_parameters() if id(p) in held}
    outputs = []
    last = model.encoder.layer[engine.layout.layers(engine.rank, 12)[-1]]
    last.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    return parts, [engine.predict(batch) for batch in BATCHES], outputs


def test_bert_splits_in_half_and_equals_the_unsplit_model():
    whole = transformers.BertModel.from_pretrained(BERT)
    with torch.no_grad():
        expected = [whole(**batch, output_hidden_states=True).hidden_states for batch in BATCHES]
    stages = on_ranks(run_stage, 2)
    assert stages[0][0] == {"embeddings", *map(str, range(6))}
    assert stages[1][0] == {"pooler", *map(str, range(6, 12))}
    for (_, predictions, outputs), layers in zip(stages, (6, 12), strict=True):
        for prediction, output, states in zip(predictions, outputs, expected, strict=True):
            assert output.shape == (2, 3, 768)
            torch.testing.assert_close(output, states[layers], rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(prediction, states[12], rtol=1e-4, atol=1e-5)
