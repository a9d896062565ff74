"""Pure functions of records. They give the same answers on a live and a loaded trace."""
