"""Checks an inference server against the export that it is meant to serve."""

from sennit.verification.served.check import verify_served

__all__ = ["verify_served"]
