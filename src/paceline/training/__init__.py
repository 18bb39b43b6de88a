"""The one training loop: collecting, pacing, learning, evaluating and watching over it."""
