"""The core's knowledge of torch: DTensor, FSDP2, memory, and torch's private names."""
