"""The headers of NIfTI, MRC and FITS files, as attributes that any format can carry.

These headers say more than a placement can, such as the timing of slices or a symmetry. So a
format turns its header into attributes and back, and a convention makes the attributes follow the
axes, in whichever file it finds them. The modules here define the attributes for both sides.
"""
