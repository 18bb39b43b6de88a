"""What Unity and Godot games have in common: settings, the source, the process and the port."""
