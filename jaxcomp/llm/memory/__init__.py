"""Predicts the memory, disk and time of a job."""
