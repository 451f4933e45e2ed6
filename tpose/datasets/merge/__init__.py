"""Several sources as one dataset that has the arrays of all, for `--merge`.

`source.py` unites open sources, once `agreement.py` has compared what they share. `groups.py` finds
the files that are joined first. `shards.py` opens a checkpoint's index as a merge of its shards,
and `index.py` reads that file.
"""
