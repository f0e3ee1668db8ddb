"""ZeRO 3 starts each gather before the unit that needs it runs, and gathers nothing that a pass does not use."""

import torch
from test_unused_weights import SKIP, Model

import reference
import sennit
from families import ragged_batch, tiny_model
from harness import on_ranks
from sennit.parallel.zero.cpu.gloo import GatherByBroadcasts


def events_of_the_second_step(layers, options):
    """Each gather as it starts, by its unit's name, and each attention's forward and backward."""
    model, events = tiny_model("mixtral", num_hidden_layers=layers), []
    engine = sennit.parallelize(model, reference.sgd(model), zero=3, micro_batch=1, **options)

    class Noted(GatherByBroadcasts):
        def __init__(self, name):
            self.name = name

        def __call__(self, *args, **kwargs):
            events.append(self.name)
            super().__call__(*args, **kwargs)

    def note_attention(number):
        def hook(_module, _inputs, output):
            events.append(f"forward {number}")
            output[0].register_hook(lambda _: events.append(f"backward {number}"))

        return hook

    for number, block in enumerate(model.model.layers):
        block.self_attn.register_forward_hook(note_attention(number))
        for name, unit in {f"block {number}": block, f"experts {number}": block.mlp.experts}.items():
            if hasattr(unit, "set_custom_all_gather"):
                unit.set_custom_all_gather(Noted(name))
    for _ in range(2):
        events.clear()
        engine.step(ragged_batch(2 * options.get("pp", 1), 5))
    return events


def test_a_block_prefetches_its_experts_and_the_next_block():
    forward = "block 0, experts 0, block 1, forward 0, experts 1, block 2, forward 1, experts 2, forward 2"
    backward = "block 2, experts 2, block 1, backward 2, experts 1, block 0, backward 1, experts 0, backward 0"
    for events in on_ranks(events_of_the_second_step, 2, 3, {}):
        assert ", ".join(events) == f"{forward}, {backward}"


def test_a_stage_gathers_only_its_own_units():
    for events in on_ranks(events_of_the_second_step, 4, 8, {"pp": 2, "schedule": "interleaved"}):
        numbers = sorted({int(event.split()[1]) for event in events})
        assert len(numbers) == 4
        for number in numbers:
            uses = events.count(f"forward {number}") + events.count(f"backward {number}")
            assert events.count(f"block {number}") == events.count(f"experts {number}") == uses == 4
        first, second = numbers[:2]
        assert events.index(f"block {second}") < events.index(f"forward {first}")


def loss_after_a_wrong_guess(folder):
    ids = ragged_batch(2, 6)["input_ids"]
    batch, skipping = {"input_ids": ids, "labels": ids}, {"input_ids": torch.full_like(ids, SKIP), "labels": ids}
    model = Model()
    engine = sennit.parallelize(model, reference.sgd(model), zero=3)
    engine.save(folder)
    first = engine.step(batch).loss
    engine.evaluate(skipping)
    engine.load(folder)
    return first, engine.evaluate(batch).loss


def test_weights_prefetched_for_a_skipped_block_are_not_used_later(tmp_path):
    first, again = on_ranks(loss_after_a_wrong_guess, 2, tmp_path)[0]
    assert again == first
