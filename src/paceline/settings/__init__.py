"""Settings as people type them: numbers, schedules, YAML, and errors that name the fix."""
