"""Records a run. Nothing here judges what it records."""
