"""What a live trace keeps beside its records, so that it can run again."""
