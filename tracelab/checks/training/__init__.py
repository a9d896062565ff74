"""Mistakes in a training loop, which a trace or a watch can show."""
