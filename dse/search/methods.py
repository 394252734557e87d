"""The methods of search, under the names that the option `--method` takes.

To add a method, write a generator function as `loop.py` describes, and list it in `METHODS`.
"""

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.extras import require_extra
from stuckat.dse.lumina.explorer import lumina
from stuckat.dse.search.baselines import BASELINES, MAX_BAYES_BUDGET
from stuckat.dse.search.loop import Method

OURS = "lumina"  # The default method. The others are baselines to compare it with.
METHODS: dict[str, Method] = {OURS: lumina, **BASELINES}
# These methods choose different designs for a different budget (number of evaluations). With any
# other method, a short search is the beginning of a longer one.
PLAN_BY_BUDGET = ("grid", "nsga2")
REQUIRED_PACKAGES = {"nsga2": "pymoo", "bayes": "optuna"}


def max_budget(name: str) -> float:
    """Give the most evaluations that the named method can make, which may be infinite."""
    return MAX_BAYES_BUDGET if name == "bayes" else float("inf")


def method_named(name: str, budget: int = 0) -> Method:
    """Look up a method, and check that its package is installed and that it can spend `budget`."""
    if name not in METHODS:
        raise unknown_name_error("method", name, METHODS)
    if name in REQUIRED_PACKAGES:
        require_extra("dse", REQUIRED_PACKAGES[name])
    if budget > max_budget(name):
        raise OptionError(f"{name} takes a budget of at most {max_budget(name)}")
    return METHODS[name]
