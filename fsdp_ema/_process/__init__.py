"""What the outer layers share with the whole process: its log, descriptors and random state."""
