"""Network parts, action distributions, normalisers, and the ways they are compiled."""
