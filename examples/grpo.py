"""A whole GRPO loop. A small MoE learns, from rewards alone, to repeat its prompt's digits in reverse.

    torchrun --nproc-per-node 2 examples/grpo.py

Each round samples a group of answers for each prompt, and moves the model towards the better ones of each group.
"""

import argparse

import torch
import transformers

import sennit

DIGITS, EQUALS = 10, 10  # The digits are their own token ids.
LENGTH, PROMPTS, GROUP = 2, 16, 16
CLIP, UPDATES, KL_WEIGHT = 0.2, 2, 0.02

CONFIG = transformers.Qwen3MoeConfig(
    vocab_size=DIGITS + 1,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    initializer_range=0.1,
)


def reward(prompt: list[int], answer: list[int]) -> float:
    """The share of the answer's digits that are right."""
    return sum(got == wanted for got, wanted in zip(answer, reversed(prompt[:-1]), strict=False)) / LENGTH


def grpo_loss(log_probs: torch.Tensor, batch: dict) -> tuple[torch.Tensor, dict]:
    """Gets `[rows, length]` for one micro-batch, and returns a sum. The engine divides by the batch's label tokens."""
    is_answer, advantages = batch["labels"] != -100, batch["advantages"][:, None]
    ratios = (log_probs - batch["sampled_log_probs"]).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    drift = batch["reference_log_probs"] - log_probs
    kl = drift.exp() - drift - 1
    return ((KL_WEIGHT * kl - gains) * is_answer).sum(), {"kl": (kl * is_answer).sum()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--ep", type=int, default=2)
    arguments = parser.parse_args()

    model = sennit.open_model(CONFIG)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    policy = sennit.parallelize(model, optimizer, ep=arguments.ep, clip=1.0, token_loss_fn=grpo_loss)
    # With LoRA, `policy.log_probs(batch, adapters=False)` would do, and no second model is needed.
    reference = sennit.parallelize(sennit.open_model(CONFIG), None, ep=arguments.ep)

    generator = torch.Generator().manual_seed(0)  # Every rank draws the same prompts.
    for number in range(arguments.rounds):
        questions = torch.randint(DIGITS, (PROMPTS, LENGTH), generator=generator).tolist()
        prompts = [[*question, EQUALS] for question in questions for _ in range(GROUP)]
        samples = policy.generate(prompts, max_new_tokens=LENGTH, stop_ids=[], seed=number)

        rewards = torch.tensor(list(map(reward, prompts, samples.tokens))).view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        # `samples.batch` has `routed_experts`, so each update goes through the experts that wrote the answers.
        batch = samples.batch | {"advantages": advantages.flatten(), "sampled_log_probs": samples.log_probs}
        own_routes = {key: value for key, value in samples.batch.items() if key != "routed_experts"}
        batch["reference_log_probs"] = reference.log_probs(own_routes)

        for _ in range(UPDATES):
            report = policy.step(batch)
        if policy.rank == 0 and (number % 10 == 0 or number == arguments.rounds - 1):
            print(
                f"round {number}: reward {rewards.mean():.3f}, KL {report.sums['kl'] / report.tokens:.3f}", flush=True
            )


if __name__ == "__main__":
    main()
