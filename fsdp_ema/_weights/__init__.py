"""Weights that anyone has stored: opening them, and finding the average among them."""
