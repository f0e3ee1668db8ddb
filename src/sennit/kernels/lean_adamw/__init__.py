"""The update of `LeanAdamW`."""
