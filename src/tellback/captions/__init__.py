"""What the caption benchmarks share: question sets, captioning and the controls."""
