"""What every layer stands on: ranks, process groups, and the record of each weight."""
