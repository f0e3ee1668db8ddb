"""Adapters for scripts that were written for other trainers."""
