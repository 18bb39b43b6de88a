"""Unity games, through the ML-Agents protocol. All but `settings` need the extra `unity`."""
