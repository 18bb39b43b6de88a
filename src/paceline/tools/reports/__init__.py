"""`report`: runs and sweeps as one HTML page, or as CSV."""
