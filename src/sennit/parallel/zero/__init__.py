"""ZeRO: data parallelism that shards weights, gradients and optimizer state, on FSDP2. Also the optimizer's step."""
