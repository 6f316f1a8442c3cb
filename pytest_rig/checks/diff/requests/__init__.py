"""The requests that both builds get, by subject."""
