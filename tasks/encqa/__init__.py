"""EncQA (Mukherjee et al., arXiv:2508.04650)."""
