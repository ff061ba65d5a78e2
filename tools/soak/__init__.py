"""The soak: long and hostile runs, beyond what tests have time for."""
