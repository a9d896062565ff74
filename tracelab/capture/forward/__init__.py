"""The forward pass: the mode that hears each op, module calls, and the stack of each."""
