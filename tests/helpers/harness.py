"""Runs a test's body on real ranks."""

from sennit.core.launch import run_ranks

# Ranks are forked from a server that has imported these, so that they start in a fraction of a second.
# The server passes over any that cannot be imported.
PRELOAD = (
    "harness",
    "families",
    "reference",
    "parity",
    "peft",
    "pytest",
    "hypothesis",
    "sennit.train.loop",
    "sennit.verification",
)


def on_ranks(function, ranks, *args, timeout=120):
    """Each rank's result. A rank that fails, or hangs, fails the test."""
    return run_ranks(function, ranks, *args, timeout=timeout, preload=PRELOAD)
