"""Real processes through seeded faults: `python -m tests.chaos --faults 200 --seed 1`."""
