"""Transforms that answer dispatch: tapes and traced functions."""
