"""A folder job (`-t` or `-r`): each file is published on its own, and one failure stops no other.

`tree.py` lists the files of `-r`, `survey.py` gives each one of the `steps.py` before anything is
written, and `run.py` then converts or copies them in turn.
"""
