"""Real processes through seeded faults: `python -m tests.chaos [plans] --faults 200 --seed 1`."""
