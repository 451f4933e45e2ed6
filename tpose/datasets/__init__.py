"""Decides which arrays a job has, and how their metadata follows the axes."""
