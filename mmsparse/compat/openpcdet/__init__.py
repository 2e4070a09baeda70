"""Stands in for the modules that OpenPCDet's setup.py builds.

Its Python allocates the results, which these functions fill, and it does the autograd. Arguments
that only repeat a tensor's size are ignored. A box's z is its centre.
"""

import numpy as np

# BEVFusion's 2-D backbone and other parts use these names. They left NumPy in 1.24, which is the
# oldest release that mmsparse takes, so no user could install their way round it.
vars(np).setdefault("int", int)
vars(np).setdefault("float", float)
