"""The link to an agent, local or through OpenSSH."""
