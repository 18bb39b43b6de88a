"""`paceline dashboard`: one page on which to watch and steer runs."""
