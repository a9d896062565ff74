"""What only a whole run shows. `verdict.py` merges it with the findings of the sampled steps."""
