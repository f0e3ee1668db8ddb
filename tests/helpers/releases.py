"""The configs of three much-used releases, restated so that plans for them need no download."""

import transformers

QWEN3 = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True, "dtype": "bfloat16"}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}, "dtype": "bfloat16"}
RELEASES = {
    "Qwen/Qwen3-30B-A3B-Instruct-2507": (transformers.Qwen3MoeConfig, QWEN3 | {"max_position_embeddings": 262144}),
    "Qwen/Qwen3.5-35B-A3B": (
        transformers.Qwen3_5MoeConfig,
        {
            "text_config": {"max_position_embeddings": 262144},
            "vision_config": {"out_hidden_size": 2048},
            "dtype": "bfloat16",
        },
    ),
    "openai/gpt-oss-20b": (transformers.GptOssConfig, MXFP4 | {"num_hidden_layers": 24, "num_local_experts": 32}),
}


def release_config(name):
    kind, values = RELEASES[name]
    return kind(**values)
