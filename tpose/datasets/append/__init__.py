"""`--append`: the existing target, joined with what the job makes of its sources.

`sources.py` opens the two and joins them, and `checks.py` refuses what the target cannot take or
has already. `job/append.py` then writes the join as a whole, or only its tail into a store.
"""
