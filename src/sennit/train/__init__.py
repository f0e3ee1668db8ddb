"""The trainer behind `sennit train`: settings, data, the loop and the run folder."""
