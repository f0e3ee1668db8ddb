"""Cuts a model into stages, and runs a schedule over them."""
