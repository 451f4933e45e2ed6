"""Steps on values, for `arrays/mapped.py`. None of them knows a format."""
