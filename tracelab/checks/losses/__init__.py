"""Losses that are given the wrong predictions or labels."""
