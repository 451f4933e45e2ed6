"""The conventions by which programs describe axes in their metadata."""
