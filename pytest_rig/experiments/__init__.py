"""What takes several launches: parity, the A/B loop, sweeps."""
