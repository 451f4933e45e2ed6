"""A folder job (`-t` or `-r`): each file is published on its own, and one failure stops no other.

`tree.py` lists the files of `-r`, `survey.py` decides what becomes of each before anything is
written, and `run.py` then converts or copies them in turn.
"""
