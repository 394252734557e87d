"""The methods of search, by name."""

from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.extras import require_extra
from stuckat.dse.lumina.explorer import lumina
from stuckat.dse.search.baselines import BASELINES, MOST_BAYES
from stuckat.dse.search.loop import Method

OURS = "lumina"
METHODS: dict[str, Method] = {OURS: lumina, **BASELINES}
BY_BUDGET = ("grid", "nsga2")  # with a smaller budget, any other does the start of the same search
NEEDS = {"nsga2": "pymoo", "bayes": "optuna"}


def most_evaluations(name: str) -> float:
    return MOST_BAYES if name == "bayes" else float("inf")


def method_named(name: str, budget: int = 0) -> Method:
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    if name in NEEDS:
        require_extra("dse", NEEDS[name])
    if budget > most_evaluations(name):
        raise OptionError(f"{name} takes a budget of at most {most_evaluations(name)}")
    return METHODS[name]
