"""What only a whole run shows. `findings.py` merges it with the findings of the sampled steps."""
