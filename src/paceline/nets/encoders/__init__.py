"""Networks that turn observations into vectors. `observations` picks one for each space."""
