"""What the commands do: run a benchmark, or score saved replies."""
