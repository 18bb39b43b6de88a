"""Everything beside training: evaluating, checking, planning, exporting, sweeps and reports."""
