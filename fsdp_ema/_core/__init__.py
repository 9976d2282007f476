"""All that a training loop needs to keep an average. It opens no file and runs no collective."""
