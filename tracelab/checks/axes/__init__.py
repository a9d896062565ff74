"""Code that runs without complaint, and works along the wrong axis."""
