"""The operations that Sennit fuses. Each has a folder, with a plain reference and the candidates that may run it.

`table.py` says what an operation is, and `selection/` tries and times the candidates on a GPU. `cpu/` has what only a
CPU needs.
"""
