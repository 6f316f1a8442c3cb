"""gate_api: what clients really send, through their own libraries.

An attached server may be production, so it gets only requests that an ordinary client could send. Checks that need
malformed requests, extreme values, a fixed slot or hang-ups are skipped there.
"""
