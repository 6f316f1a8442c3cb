"""A stand-in for `busctl` and `systemctl`, which moves processes among real cgroups that a test has made.

FAKE_SYSTEMD holds JSON: the folder for new `scopes` (none: it refuses), the `bus` on which it answers, and properties.
"""

import json
import os
import sys

facts = json.loads(os.environ["FAKE_SYSTEMD"])
words = sys.argv[1:]
if "StartTransientUnit" in words:
    if not facts["scopes"] or words[0] != facts["bus"]:
        sys.exit("Call failed: Access denied")
    scope = os.path.join(facts["scopes"], words[7])
    os.mkdir(scope)
    with open(f"{scope}/cgroup.procs", "w") as members:
        members.write(words[13])
elif "show" in words:
    print(f"KillMode={facts.get('KillMode', 'control-group')}")
elif words[-1] in facts:
    print(facts[words[-1]])
else:
    sys.exit("Failed to get property")
