"""What every other package uses: verdicts, findings, errors, and reading text."""
