"""Decides whether the arrays of two sources agree, for a join, a merge or an append.

`agreement.py` compares their shapes, types and values, and `labels.py` their placements and
quantities. Before that, `fitting.py` gives both one order of axes, and `times.py` one epoch.
`added.py` compares an array with the coordinates of the existing file to which it is added.
"""
