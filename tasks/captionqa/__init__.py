"""CaptionQA (Yang et al., arXiv:2511.21025)."""
