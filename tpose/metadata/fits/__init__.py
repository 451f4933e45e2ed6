"""FITS keywords: world coordinates, their distortions, and others that depend on the axes."""
