"""gate_api: what clients really send, through their own libraries."""
