"""From a frame to the text of an expression, a definition or a name."""
