"""What `%load_ext tracelab` adds to IPython."""
