"""Quantizes a model block by block, and resumes after a kill."""
