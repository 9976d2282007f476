"""What the core needs to know of torch: DTensor, FSDP2, memory, and private names."""
