"""Mistakes in how a model is put together and called."""
