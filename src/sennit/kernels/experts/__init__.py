"""The experts' matmul: one autograd function, a plain reference, and a back end for CPUs and for GPUs."""
