"""What only CPU ranks need of ZeRO. A run on GPUs uses nothing here."""
