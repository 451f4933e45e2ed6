"""The headers of NIfTI, MRC and FITS files, as attributes that any format can carry.

These headers say more than `geometry.py` can, such as a rotation or the timing of slices. So a
format turns its header into attributes and back, and a convention makes the attributes follow the
axes, in whichever file it finds them. The modules here define the attributes for both sides.
"""
