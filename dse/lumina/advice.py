"""Have a language model build the dependency map, by reading the source of the GPU model.

The map says which parameters each *part* of a time or of the area depends on, such as the time
spent on main memory. Each such dependency is an *edge*. When a search has `--llm`,
`search/exploration.py` uses this map in place of the built-in one from `qualitative_map`. The
language model's claims are never trusted: each is tested on the GPU model. The Lumina paper
(arXiv 2603.05904) calls this step the qualitative engine.

The prompt quotes the source of the class `Gpu`, `gpu/operators.py` and `gpu/area.py`, with their
comments. An edit to any of those therefore changes what the language model is sent.
"""

import inspect
import json

from stuckat.core.errors import ToolError
from stuckat.core.workers.progress import print_status
from stuckat.dse.design.dependency_map import (
    DependencyMap,
    confirmed_edges,
    traced_map,
    with_protection,
)
from stuckat.dse.design.evaluation import AREA
from stuckat.dse.design.space import SIZES
from stuckat.dse.gpu import area, hardware, operators
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.llm.replies import ANSWERED, BAD_REPLY, FINISHED


def check_endpoint(llm: Endpoint) -> None:
    """Raise `ToolError` unless the language model finishes a reply to one short question.

    The long prompt for the map would be a poor test. A small model may refuse that prompt, and
    still be able to choose among the designs that the search offers it.
    """
    reply = llm.ask("Which is larger?\nA) 2\nB) 1\nAnswer with one letter.")
    if reply.outcome not in FINISHED:
        raise ToolError(
            f"the LLM did not answer a first question ({reply.outcome.replace('_', ' ')}: "
            f"{reply.problem}), so nothing was evaluated. Check --llm, --llm-model and "
            "STUCKAT_LLM_KEY"
        )


def _map_prompt(keys: list[str]) -> str:
    source = inspect.getsource(hardware.Gpu) + "".join(map(inspect.getsource, (operators, area)))
    return (
        f"This is a model of a GPU.\n\n```python\n{source}```\n\n"
        f"Its parameters are {', '.join(SIZES)}. For each of these times and areas, list the "
        f"parameters that it depends on: {', '.join(keys)}. Answer with one JSON object, such as "
        '{"time.links": ["links"], "area.buffer": ["global_buffer_mb"]}.'
    )


def _parse_claims(text: str) -> dict[str, frozenset[str]]:
    """Find the JSON object in a reply, and give the known parameters listed under each key."""
    try:
        answer = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return {}
    return {
        key: frozenset(name for name in SIZES if name in names)
        for key, names in answer.items()
        if isinstance(names, list)
    }


def _edge_count(edges: DependencyMap) -> int:
    return sum(map(len, edges.values()))


def map_from_llm(llm: Endpoint, model: Model) -> DependencyMap:
    """Ask the language model `llm` for the dependency map of the GPU model `model`.

    An edge is kept only if a change of its parameter does change its part. A part that is left
    without an edge gets the edges of the built-in map.
    """
    built_in = confirmed_edges(model, traced_map(model))
    # The prompt names a part as "time.links" or "area.sram". The time to first token and the time
    # per output token share their keys.
    keys = {
        (objective, part): f"{'area' if objective == AREA else 'time'}.{part}"
        for objective, part in built_in
        if objective in (*PHASES, AREA)
    }
    reply = llm.ask(_map_prompt(list(dict.fromkeys(keys.values()))))
    claims = _parse_claims(reply.text)
    claimed = {part: claims[key] for part, key in keys.items() if key in claims}
    accepted = {part: names for part, names in confirmed_edges(model, claimed).items() if names}
    outcome = BAD_REPLY if reply.outcome == ANSWERED and not accepted else reply.outcome
    llm.counts[outcome] += 1
    if accepted:
        right, total = _edge_count(accepted), sum(len(built_in[part]) for part in keys)
        wrong = _edge_count(claimed) - right
        print_status(
            f"the LLM's map has {right} of the {total} true dependencies, and {wrong} false ones"
        )
    else:
        print_status(
            f"the LLM gave no map ({outcome.replace('_', ' ')}), so the built-in map is used"
        )
    return with_protection(built_in | accepted)
