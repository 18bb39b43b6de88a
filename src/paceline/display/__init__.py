"""Text and charts for people: the console, notebooks and number formats."""
