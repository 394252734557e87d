"""Distil the responses of a fault simulation into the measured columns of each signature.

A campaign hands over one block of responses at a time, and only running totals are kept, so memory
does not grow with the number of vectors.

- `tally`: holds the running totals for a batch of faults.
- `reduction`: the kernel that adds one block of responses to those totals.
- `subsample`: the part of that kernel that keeps a uniform sample of the wrong results.
- `severity`: measures each fault's error in whole dot products.
- `columns`: turns the finished totals into Arrow columns.
"""
