"""Decides which arrays a job has, what it takes from each, and in what order of axes."""
