"""Matched mode: the gates say which outputs are wrong, and a replay profile says how."""

import dataclasses

import numpy as np
import torch

from stuckat.injector.baselines import BitFlip
from stuckat.injector.exact.faulty_chip import Results
from stuckat.injector.replay.chain_profile import Product
from stuckat.injector.replay.corruption import altered
from stuckat.injector.replay.patterns import Pattern, picks_for
from stuckat.injector.rounding import rms_of, scale_for
from stuckat.injector.site import FaultSite
from stuckat.intercept.matmuls import Matmul


class Substitute:
    def __init__(self, site: FaultSite) -> None:
        flips = site.profile == "flip"
        replayed = FaultSite(BitFlip()) if flips else FaultSite(site.fault, profile=site.profile)
        self._pattern, self._seed = Pattern(replayed), site.seed

    def errors_for(self, results: Results, matmul: Matmul, held: str, purpose: str) -> Results:
        """Give the wrong results, with the profile's errors in place of the gates'. `held` is the
        format of the tensor that they go into."""
        results, pattern, chains = results.changed(), self._pattern, None
        if not (count := results.elements.shape[1]):
            return results
        with np.errstate(invalid="ignore"):
            right = torch.from_numpy(results.sums[1].astype(np.float64) * results.factor)
        if pattern.has_chains:
            scales = rms_of(matmul.a.view), rms_of(matmul.b.view)
            chains = pattern.chain_errors(Product(matmul.shape[3], *scales))
        wrong, fmt = right, pattern.format_for(held)
        if chains is None or chains.share:
            picks = picks_for(self._seed, purpose, count)
            scale = float(scale_for(matmul.out.tensor, fmt))
            wrong = altered(right, pattern, picks, chains, fmt, scale)
        sums = torch.stack([wrong, right]).numpy()
        return dataclasses.replace(results, sums=sums, factor=1.0, replace=False)
