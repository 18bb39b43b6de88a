"""The supervised pool: processes, shared memory, deadlines and restarts."""
