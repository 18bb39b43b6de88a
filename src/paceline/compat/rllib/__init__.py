"""RLlib and Tune, translated to Paceline's own parts. Scripts import it as `paceline.rllib`."""
