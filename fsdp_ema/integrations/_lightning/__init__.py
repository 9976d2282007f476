"""The parts of the Lightning callback: its checkpoints, and a teacher inside the module.

A save begins in `saving.py`, and a load in `loading.py`. Both must allow for whatever the module's
own checkpoint hooks do to the weights. See [Note: checkpoint hooks].
"""
