"""Checks that run the recorded ops again, to see which inputs a prediction depends on."""
