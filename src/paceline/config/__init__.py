"""From the settings that a user gives to the complete config of a run."""
