"""Helpers that know no benchmark."""
