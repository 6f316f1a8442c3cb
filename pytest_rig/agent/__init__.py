"""The program that runs on each rig host: Python 3.9, the standard library and pynvml only.

It owns the processes, the floor, the locks and the production restore, so that these hold while pytest is stuck or
dead. Its modules import each other relatively, because they travel to the host as text.

It does so on the machine that runs pytest too: a SIGKILL skips every teardown, and a parent-death signal would miss a
wrapper's children. As it travels over stdin, nothing is installed on a host, and it always matches its controller.
"""
