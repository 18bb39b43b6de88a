"""Games made with the Godot RL Agents plugin."""
