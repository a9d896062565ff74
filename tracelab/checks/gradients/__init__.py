"""Gradients that do not reach the weights, or arrive at a useless size."""
