"""What headers and attributes mean, in whichever container they are stored."""
