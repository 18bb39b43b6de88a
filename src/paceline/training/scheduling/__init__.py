"""What changes as a run goes on: self-play opponents and curriculum lessons."""
