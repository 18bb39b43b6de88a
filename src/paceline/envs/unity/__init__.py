"""Unity games, through the ML-Agents protocol. Running one needs the extra `unity`."""
