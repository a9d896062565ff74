"""Folds a run into a tree of nodes, and chooses which of them a picture shows."""
