"""Episode files: Paceline's own, Unity's .demo files and RLlib's JSON. Nothing in them is run."""
