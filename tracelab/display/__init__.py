"""Shows a run: as text, as a static picture, and as the explorer."""
