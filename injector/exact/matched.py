"""Matched mode: the faulty gates decide which outputs are wrong, and another model by how much.

That error model is chosen by the option `profile`:

- "chain" adds the error that the fault gave in a simulated dot product of random operands.
- "mask" flips the bits that one faulty operation flipped.
- "flip" flips one random bit.

This compares error models on equal terms, since the fault, the steps and the elements stay those of
exact mode, which keeps the gates' own errors. `ExactHandler` calls `MatchedErrors.substitute`
between simulating a matmul and writing the results back.
"""

import numpy as np
import torch

from stuckat.injector.baselines import BitFlip
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.storage import with_whole_sums
from stuckat.injector.replay.chain_profile import MatmulStats
from stuckat.injector.replay.corruption import apply_errors
from stuckat.injector.replay.patterns import ErrorPattern, draw_picks
from stuckat.injector.rounding import rms_of, tensor_scale
from stuckat.injector.site import FaultSite
from stuckat.intercept.matmuls import Matmul


class MatchedErrors:
    """Supplies the errors that a `FaultSite` in matched mode asks for with its `profile`."""

    def __init__(self, site: FaultSite, *, is_storage: bool) -> None:
        self._is_storage = is_storage
        if site.profile == "flip":
            replayed = FaultSite(BitFlip())
        else:
            replayed = FaultSite(site.fault, profile=site.profile, duty=site.duty)
        self._pattern, self._seed = ErrorPattern(replayed), site.seed

    def substitute(
        self, results: Results, matmul: Matmul, tensor_format: str, purpose: str
    ) -> Results:
        """Return the wrong results only, with the profile's errors in place of the gates'.

        Args:
            results: What the gates computed.
            matmul: The matmul that they computed it for.
            tensor_format: The number format of the matmul's result, real or emulated.
            purpose: A name for this matmul in this step. Together with `FaultSite.seed`, it selects
                the stream of random numbers.
        """
        if self._is_storage:  # Its results hold only errors.
            results = with_whole_sums(results, matmul)
        results, pattern = results.only_wrong(), self._pattern
        count = results.elements.shape[1]
        if not count:
            return results
        with np.errstate(invalid="ignore"):
            healthy = torch.from_numpy(results.sums[1].astype(np.float64) * results.factor)
        chains = None
        if pattern.has_chains:
            stats = MatmulStats(matmul.shape[3], rms_of(matmul.a.view), rms_of(matmul.b.view))
            chains = pattern.chain_errors(stats)
        faulty, fmt = healthy, pattern.format_for(tensor_format)
        if chains is None or chains.wrong_share:
            picks = draw_picks(self._seed, purpose, count)
            scale = float(tensor_scale(matmul.out.tensor, fmt))
            faulty = apply_errors(healthy, pattern, picks, chains, fmt, scale)
        sums = torch.stack([faulty, healthy]).numpy()
        return results._replace(sums=sums, factor=1.0, replace=False)
