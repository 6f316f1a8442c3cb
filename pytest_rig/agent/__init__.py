"""The program that runs on each rig host: Python 3.9, the standard library and pynvml only.

It owns the processes, the floor, the locks and the production restore, so that these hold while pytest is stuck or
dead. Its modules import each other relatively, because they travel to the host as text.
"""
