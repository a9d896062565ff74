"""Records a run. Nothing here interprets what it records."""
