"""Stands in for the modules that OpenPCDet's setup.py builds.

Its Python allocates the results, which these functions fill, and it does the autograd. Arguments
that only repeat a tensor's size are ignored. A box's z is its centre.
"""
