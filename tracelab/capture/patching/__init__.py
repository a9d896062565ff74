"""Changes to torch: the table of them, how they are made, and how they are taken back."""
