"""Graphs: recording, replay and their wire formats."""
