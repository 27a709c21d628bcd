"""Results: scored replies, their notes, and the run folder that keeps them."""
