"""Workers and server up and down: readiness, reuse and diagnosis."""
