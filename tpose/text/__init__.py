"""Text for people: arrays and plans as tables, and messages in the library's own spelling."""
