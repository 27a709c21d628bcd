"""Helpers that depend on no benchmark and no backend."""
