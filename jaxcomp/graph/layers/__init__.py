"""Finds the products of a graph with its weights."""
