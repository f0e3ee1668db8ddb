"""What only a CPU needs: fused steps in C, and a way round the slow paths of its matmuls."""
