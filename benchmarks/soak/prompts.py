"""Works out what became of each prompt without the trainer's counters, and then holds the counters to that."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from more_itertools import map_reduce

from .evidence import Evidence, Row


class Fate(NamedTuple):
    name: Literal["trained", "over_budget", "filtered", "in_pool"]
    step: int


type Fates = dict[int, list[Fate]]
"""By the prompt's number. A prompt that was retired has none, and no prompt should have two."""


def find_fates(evidence: Evidence) -> Fates:
    fates: Fates = defaultdict(list)
    budget = evidence.config["algorithm"]["token_budget"]
    for step, responses in evidence.rollouts.items():
        tokens = 0
        groups = _groups(responses)
        for number, group in groups.items():
            fates[number].append(Fate("trained" if tokens < budget else "over_budget", step))
            tokens += sum(len(response["response_ids"]) for response in group)
        for number in _filtered(evidence, step, max(groups)):
            fates[number].append(Fate("filtered", step))
    for group in evidence.last_parts["source"]["pool"]["groups"]:
        fates[group["number"]].append(Fate("in_pool", evidence.last_step))
    return {number: fates[number] for number in range(max(fates) + 1)}


def count_fates(fates: Fates) -> Counter[str]:
    counts = Counter[str](each[0].name if each else "retired" for each in fates.values())
    counts["drawn"] = len(fates)
    return counts


def check_prompts(evidence: Evidence, fates: Fates) -> Iterator[str]:
    for number, each in fates.items():
        if len(each) > 1:
            yield f"prompt {number} was " + " and ".join(f"{fate.name} in step {fate.step}" for fate in each)
    yield from _check_groups(evidence)
    yield from _check_totals(evidence, fates)
    yield from _check_each_step(evidence, fates)
    yield from _check_retirements(evidence, [number for number, each in fates.items() if not each])


def _groups(responses: list[Row]) -> dict[int, list[Row]]:
    return map_reduce(responses, lambda response: response["group"])


def _filtered(evidence: Evidence, step: int, last_kept: int) -> Iterator[int]:
    """The groups whose rewards were tied in this step. In partial mode, those after the last kept one wait."""
    size = len(evidence.rows)
    takes_all = evidence.config["rollout"]["mode"] != "partial"
    for row, grades in map_reduce(evidence.grades.get(step, []), lambda grade: grade["row"]).items():
        number = row + size * round((last_kept - row) / size)  # The buffer spans far less than an epoch.
        if len({grade["reward"] for grade in grades}) == 1 and (takes_all or number < last_kept):
            yield number


def _check_groups(evidence: Evidence) -> Iterator[str]:
    rollout = evidence.config["rollout"]
    for step, responses in evidence.rollouts.items():
        for number, group in _groups(responses).items():
            name = f"prompt {number} in step {step}"
            prompt = evidence.rows[number % len(evidence.rows)]["prompt"]
            if len(group) != rollout["group_size"]:
                yield f"{name} has {len(group)} responses"
            if any(f">{prompt}<" not in response["prompt"] for response in group):
                yield f"{name} is not the data's {prompt!r}"
            ages = {step - 1 - version for response in group for version in response["versions"]}
            if not 0 <= min(ages) <= max(ages) <= rollout["max_staleness"]:
                yield f"{name} has tokens that are {sorted(ages)} steps old"


def _check_totals(evidence: Evidence, fates: Fates) -> Iterator[str]:
    """A prompt that has vanished looks like a retired one, but the run has not counted it."""
    found = count_fates(fates)
    for name, counted in evidence.last_parts["source"]["prompts"].items():
        if counted != found[name]:
            yield f"the last checkpoint counts {counted} prompts as {name}, and the audit finds {found[name]}"


def _check_each_step(evidence: Evidence, fates: Fates) -> Iterator[str]:
    by_step = Counter(fate for each in fates.values() for fate in each)
    for name in ("trained", "over_budget", "filtered"):
        totals = list(accumulate(by_step[Fate(name, step)] for step in range(evidence.last_step + 1)))
        for row in evidence.metrics:
            step = row["step"]
            if step <= evidence.last_step and row[f"prompts/{name}"] != totals[step]:
                yield f"step {step} logs prompts/{name}={row[f'prompts/{name}']}, and the audit finds {totals[step]}"
                break


def _check_retirements(evidence: Evidence, retired: list[int]) -> Iterator[str]:
    """A prompt may be retired only once it is old enough to be stale, or with the whole buffer."""
    drawn = {row["step"]: row["prompts/drawn"] for row in evidence.metrics}
    bound = evidence.config["rollout"]["max_staleness"]
    for row in evidence.metrics:
        step = row["step"]
        # A buffer that is emptied after a step also holds what the next step has drawn so far.
        emptied = [drawn.get(each + 1, 0) for each in evidence.emptied_after if each < step]
        may_be_retired = max([drawn.get(step - bound, 0), *emptied])
        allowed = sum(number < may_be_retired for number in retired)
        if row["prompts/retired"] > allowed:
            yield f"by step {step} the run had retired {row['prompts/retired']} prompts, and had cause for {allowed}"
            return
