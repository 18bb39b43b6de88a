"""Other trainers' settings, translated to Paceline's. There is no learning code here."""
