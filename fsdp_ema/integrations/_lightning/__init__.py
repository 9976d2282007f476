"""The parts of the Lightning callback: its checkpoints, and a teacher inside the module."""
