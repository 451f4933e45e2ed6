"""Locks a target, builds it under a temporary name, and publishes it whole or not at all."""
