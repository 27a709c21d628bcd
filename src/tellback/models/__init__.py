"""Loading harness models, and getting replies from them."""
