"""The one keeper of state. It lets the user's code run once more and leave no mark."""
