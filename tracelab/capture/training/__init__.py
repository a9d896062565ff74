"""The events of a training loop, such as fetching a batch or updating the weights."""
