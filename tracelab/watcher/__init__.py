"""Follows a training loop from outside. `loop.py` hears what it does, and tells the other parts."""
