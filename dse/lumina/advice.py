"""The qualitative engine with a language model, which reads the GPU model's source."""

import inspect
import json

from stuckat.core.errors import ToolError
from stuckat.core.workers.progress import say
from stuckat.dse.design.evaluation import AREA
from stuckat.dse.design.space import SIZES
from stuckat.dse.design.structure import Map, confirmed, traced, with_protection
from stuckat.dse.gpu import area, hardware, operators
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.llm.replies import ANSWERED, BAD_REPLY, FINISHED


def check_endpoint(llm: Endpoint) -> None:
    """Raise `ToolError` unless the model finishes a reply to one short question.

    The map's prompt would not do: a small model may refuse one so long, and still choose moves.
    """
    reply = llm.ask("Which is larger?\nA) 2\nB) 1\nAnswer with one letter.")
    if reply.how not in FINISHED:
        raise ToolError(
            f"the LLM did not answer a first question ({reply.how.replace('_', ' ')}: "
            f"{reply.problem}), so nothing was evaluated. Check --llm, --llm-model and "
            "STUCKAT_LLM_KEY"
        )


def _prompt(keys: list[str]) -> str:
    source = inspect.getsource(hardware.Gpu) + "".join(map(inspect.getsource, (operators, area)))
    return (
        f"This is a model of a GPU.\n\n```python\n{source}```\n\n"
        f"Its parameters are {', '.join(SIZES)}. For each of these times and areas, list the "
        f"parameters that it depends on: {', '.join(keys)}. Answer with one JSON object, such as "
        '{"time.links": ["links"], "area.buffer": ["global_buffer_mb"]}.'
    )


def _claims(text: str) -> dict[str, frozenset[str]]:
    try:
        given = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return {}
    lists = {key: own for key, own in given.items() if isinstance(own, list)}
    return {key: frozenset(name for name in SIZES if name in own) for key, own in lists.items()}


def read_map(llm: Endpoint, model: Model) -> Map:
    """Keep the LLM's edges that a perturbation confirms. A part left with none gets ours."""
    rules = confirmed(model, traced(model))
    keys = {
        p: f"{'area' if p[0] == AREA else 'time'}.{p[1]}" for p in rules if p[0] in (*PHASES, AREA)
    }
    reply = llm.ask(_prompt(list(dict.fromkeys(keys.values()))))
    claims = _claims(reply.text)
    claimed = {part: claims[key] for part, key in keys.items() if key in claims}
    kept = {part: names for part, names in confirmed(model, claimed).items() if names}
    how = BAD_REPLY if reply.how == ANSWERED and not kept else reply.how
    llm.counts[how] += 1
    stated, right = (sum(map(len, each.values())) for each in (claimed, kept))
    known = sum(len(rules[part]) for part in keys)
    if kept:
        say(f"the LLM's map has {right} of the {known} edges, and {stated - right} that failed")
    else:
        say(f"the LLM gave no map ({how.replace('_', ' ')}), so the built-in map is used")
    return with_protection(rules | kept)
