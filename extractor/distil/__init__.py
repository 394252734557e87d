"""Distil the responses of a fault simulation into the measured columns of each signature.

The *responses* are the outputs that each fault flips, and a *signature* is the stored summary of
one fault. `campaign.py` hands over the responses to one block of input vectors at a time. Only
running totals are kept, so memory does not grow with the number of vectors.

- `tally.py`: holds the running totals for a batch of faults.
- `reduction.py`: the kernel that adds one block of responses to those totals.
- `subsample.py`: the part of that kernel that keeps a uniform sample of the wrong results.
- `window.py`: judges each error again by the alarms that follow it.
- `witnesses.py`: the kernel that stores a fault's outputs on its example vectors.
- `commonest.py`: the kernel that finds the commonest errors in each fault's sample.
- `wrong_results.py`: lists the wrong results on chosen vectors, for `severity.py`.
- `severity.py`: measures each fault's error in whole dot products.
- `columns.py`: turns the finished totals into Arrow columns.
- `strikes.py`: merges the strikes on each site of a transient fault, and counts their fates.
"""
