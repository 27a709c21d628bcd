"""The workers that answer requests: in this process, on torchrun's ranks, or on Ray actors."""
