"""Tiny multimodal models, and batches in which only some rows have images."""

import torch
import torch.nn.functional as F
import transformers

from families import COMMON, randomise

IMAGE, START, END = 61, 62, 63
TEXT = COMMON | {"vocab_size": 64, "num_hidden_layers": 4, "head_dim": 8, "moe_intermediate_size": 16}
TEXT |= {"max_position_embeddings": 512, "num_experts": 4}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
QWEN_TEXT = TEXT | {"num_experts_per_tok": 2, "rope_parameters": AXES}
QWEN_VISION = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 16, "initializer_range": 0.1}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA_TEXT = TEXT | {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 8, "sliding_window": 6}
GEMMA_TEXT |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, "patch_size": 2}
GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pooling_kernel_size": 2}
GEMMA_VISION |= {"position_embedding_size": 64, "initializer_range": 0.1}
CONFIGS = {
    # The tower's features are added after each of three layers, so also in a pipeline's second stage.
    "qwen3_vl_moe": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0, 1, 2]}),
    "qwen3_5_moe": (QWEN_TEXT | LINEAR | {"shared_expert_intermediate_size": 16}, QWEN_VISION),
    "gemma4": (GEMMA_TEXT, GEMMA_VISION),
}


def multimodal_model(family, frozen=False, vocabulary=64, image_token=IMAGE):
    text, vision = CONFIGS[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=text | {"vocab_size": vocabulary}, vision_config=dict(vision), image_token_id=image_token
    )
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "language_model" in name or "lm_head" in name)
        if family == "gemma4" and "q_norm" in name:
            # Gemma does not scale its scores. Unscaled, one bit of a weight moves the fourth step's gradients by 6e-4.
            parameter.data *= 8**-0.5
    return model


def image_batch(family, sizes_by_row, seed):
    """Each image's size is its height and width in tokens. A token has 2 x 2 patches."""
    torch.manual_seed(seed)
    rows = []
    for sizes in sizes_by_row:
        marks = [token for height, width in sizes for token in (START, *[IMAGE] * (height * width), END)]
        words = torch.randint(2, IMAGE, (int(torch.randint(5, 9, ())),)).tolist()
        rows.append(torch.tensor(words[:2] + marks + words[2:]))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "mm_token_type_ids": (ids == IMAGE).long()}
    batch["labels"] = ids.masked_fill((ids == 0) | (ids >= IMAGE), -100)
    if not (grids := [(1, 2 * height, 2 * width) for sizes in sizes_by_row for height, width in sizes]):
        return batch
    if family != "gemma4":
        grid = torch.tensor(grids)
        return batch | {"pixel_values": torch.randn(int(grid.prod(1).sum()), 24), "image_grid_thw": grid}
    places = [torch.cartesian_prod(torch.arange(width), torch.arange(height)) for _, height, width in grids]
    places = torch.stack([F.pad(each, (0, 0, 0, 24 - len(each)), value=-1) for each in places])
    return batch | {"pixel_values": torch.rand(len(grids), 24, 12), "image_position_ids": places}


def mixed_batches(family):
    """Images on the last rank only, on none, as many as rows but in one row, and in the row that fillers repeat."""
    sizes = [[], [], [], [(1, 2), (2, 2)], [(2, 3)]], [[], []], [[(2, 1), (1, 1)], []], [[(1, 3)]]
    return [image_batch(family, each, seed) for seed, each in enumerate(sizes)]


def backward_whole(model, batch):
    """For `reference.train`: the batch in one pass, as the processor gave it."""
    logits = model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())
    if loss.requires_grad:
        loss.backward()
    return loss.item(), 0.0
