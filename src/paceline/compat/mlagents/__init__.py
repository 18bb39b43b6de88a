"""`paceline mlagents`: the trainer files, flags and results of mlagents-learn."""
