"""The library: what `tpose` exports, and what the command calls."""
