"""The kinds of fault. Each strikes, and returns the steps that undo it; or None if it cannot."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks.chaos.checks import require
from benchmarks.chaos.network import Path
from benchmarks.chaos.run import HEARTBEAT_SECONDS, USUAL_LINK, Run
from benchmarks.chaos.sites import HUB, ISLANDS, Job, Site

Step = Callable[[], None]
LATEST, OLD, DAMAGED, NOTHING = "latest", "old", "damaged", "nothing"  # What a restart loads.


@dataclass
class Strike:
    repairs: list[Step]
    kills: bool = False
    severs: bool = False  # No address is left that all survivors can reach.
    at: float = field(default_factory=time.monotonic)


# The flag says that no other fault is in force.
Fault = Callable[[Run, bool], Strike | None]


def _mortal(run: Run) -> list[Job]:
    return [job for job in run.islands() if job.site.name != run.setup.spared]


def _restart(run: Run, job: Job, source: str = LATEST) -> None:
    run.reap(job)
    if job.site is HUB or source == NOTHING:
        return run.start(job.site, None)
    saved = run.checkpoints(job.site)
    chosen = run.dice.choice(saved[:-1] or saved) if source == OLD else saved[-1]
    run.start(job.site, run.damaged(chosen) if source == DAMAGED else chosen)


def _kill(run: Run, victims: Sequence[Job], source: str = LATEST) -> Strike | None:
    if not victims:
        return None
    strike = Strike([partial(_restart, run, job, source) for job in victims], kills=True)
    for job in victims:
        run.stop(job)
    strike.severs = not any(site.accepts for site in run.jobs)
    return strike


def _one_of(run: Run, jobs: Sequence[Job]) -> list[Job]:
    return run.dice.sample(jobs, min(1, len(jobs)))


def kill_island(source: str, run: Run, alone: bool) -> Strike | None:
    jobs = [job for job in _mortal(run) if source == LATEST or job.site != run.keeper]
    return _kill(run, _one_of(run, jobs), source)


def kill_several(run: Run, alone: bool) -> Strike | None:
    jobs, count = _mortal(run), run.dice.choice([2, 2, 3])
    return _kill(run, run.dice.sample(jobs, count)) if len(jobs) >= count else None


def kill_rank(run: Run, alone: bool) -> Strike | None:
    """Its siblings are left to notice."""
    for job in _one_of(run, [job for job in _mortal(run) if job.ranks > 1]):
        strike = Strike([partial(_restart, run, job)], kills=True)
        run.stop(job, rank=run.dice.randrange(job.ranks))
        return strike
    return None


def kill_coordinator(run: Run, alone: bool) -> Strike | None:
    named = {job.states[0]["coordinator"] for job in run.islands() if 0 in job.states}
    hosts = [job for job in _mortal(run) if job.site.name in named]
    if HUB in run.jobs:
        hosts = [] if run.setup.spared == HUB.name else [run.jobs[HUB]]
    return _kill(run, _one_of(run, hosts))


def kill_relay(run: Run, alone: bool) -> Strike | None:
    """Kills the relay that islands try first. If it can, it first has every round cross a relay."""
    relays = [run.jobs[site] for site in run.sites if site.accepts and site in run.jobs]
    if not relays or relays[0].site.name == run.setup.spared:
        return None
    repairs = []
    if alone and relays[0].site is HUB:
        repairs = _cut(run, [(relays[1].site, relays[2].site)], both_ways=True).repairs
        run.wait(HEARTBEAT_SECONDS)
        run.expect("one run through relays", partial(run.together, time.monotonic()))
    strike = _kill(run, relays[:1])
    assert strike is not None
    strike.repairs += repairs
    strike.severs |= bool(repairs)
    return strike


def kill_open_sites(run: Run, alone: bool) -> Strike | None:
    """Leaves the islands that only dial out, and the hub between them."""
    victims = [job for job in _mortal(run) if job.site.accepts]
    if not alone or HUB not in run.jobs or len(victims) < 2:
        return None
    strike = _kill(run, victims)
    for job in victims:
        job.end()
    run.expect_rounds(run.islands(), time.monotonic())
    run.expect("a round through the hub", partial(run.together, 0))
    return strike


def terminate(run: Run, alone: bool) -> Strike | None:
    """The script's handler saves, and the island restarts from that."""

    def resume(job: Job) -> None:
        run.expect(f"{job.label} to exit", lambda: not any(p.is_alive() for p in job.processes))
        code = job.processes[0].exitcode
        _restart(run, job)
        saved = job.states[0]["kind"] == "saved" and code == 0
        require(saved, f"{job.label} did not save and exit on SIGTERM: {job.error or code}")

    ready = [job for job in _mortal(run) if len(job.states) == job.ranks and not job.frozen]
    for job in _one_of(run, ready):
        strike = Strike([partial(resume, job)])
        run.stop(job, signal.SIGTERM)
        return strike
    return None


def _kill_all(run: Run) -> list[Job]:
    victims = [job for job in run.jobs.values() if job.site.name != run.setup.spared]
    if any(job not in victims for job in run.islands()):
        return []
    for job in victims:
        job.send(signal.SIGSTOP)  # So that none outlives another.
    _kill(run, victims)
    return victims


def outage(run: Run, alone: bool) -> Strike | None:
    """All die, and come back in any order, with whatever they have."""
    repairs: list[Step] = []
    for job in _kill_all(run):
        source = run.dice.choice([LATEST, OLD, DAMAGED, NOTHING])
        repairs.append(partial(_restart, run, job, LATEST if job.site == run.keeper else source))
    return Strike(repairs) if repairs else None


def outage_worst_first(run: Run, alone: bool) -> Strike | None:
    """All die, and two islands with old checkpoints or none train before the others come."""
    if not alone or not (victims := _kill_all(run)):
        return None
    first = run.dice.sample([job for job in victims if job.site not in (HUB, run.keeper)], 2)
    source = run.dice.choice([OLD, NOTHING])
    hubs = [job for job in victims if job.site is HUB]
    for job in (*hubs, *first):
        _restart(run, job, source)
    if run.setup.has_hub or any(job.site.accepts for job in first):
        # A hub that was spared may not have noticed every death yet. They then hear of the
        # trained state from it, and rightly wait.
        began = time.monotonic()
        run.expect(
            "the first two to train", lambda: run.together(began) or run.checks.waiting_at > began
        )
    return Strike([partial(_restart, run, job) for job in victims if job not in (*hubs, *first)])


def kill_donors(run: Run, alone: bool) -> Strike | None:
    """Two empty islands hear of the run, and the rest die while they join."""
    if not alone or len(_mortal(run)) < len(ISLANDS):
        return None
    joiners = run.dice.sample([job for job in run.islands() if job.site != run.keeper], 2)
    donors = [job for job in run.islands() if job not in joiners]
    _kill(run, joiners)
    for job in joiners:
        _restart(run, job, NOTHING)
    run.wait(HEARTBEAT_SECONDS, lambda: any(run.jobs[job.site].heard_of_round for job in joiners))
    _kill(run, donors)
    run.wait(run.dice.uniform(0, 2 * HEARTBEAT_SECONDS))
    return Strike([partial(_restart, run, job) for job in donors])


def freeze(whole: bool, run: Run, alone: bool) -> Strike | None:
    def thaw(job: Job) -> None:
        run.note(f"thaw {job.label}")
        job.frozen = False
        job.send(signal.SIGCONT)

    jobs = [job for job in run.jobs.values() if not job.frozen and (whole or job.ranks > 1)]
    for job in _one_of(run, jobs):
        rank = None if whole else run.dice.randrange(job.ranks)
        run.note(f"freeze {job.label}, rank {rank}")
        job.frozen = True
        job.send(signal.SIGSTOP, rank)
        return Strike([partial(thaw, job)])
    return None


def _cut(run: Run, pairs: Sequence[tuple[Site, Site]], both_ways: bool) -> Strike:
    paths: list[Path] = [(a.host, b.host) for a, b in pairs]
    if both_ways:
        paths += [(b, a) for a, b in paths]
    text = ", ".join(f"{a.name}{'-' if both_ways else '>'}{b.name}" for a, b in pairs)

    def mend() -> None:
        run.note(f"mend {text}")
        run.network.mend(paths)

    run.note(f"cut {text}")
    run.network.cut(paths)
    return Strike([mend])


def cut_one_way(run: Run, alone: bool) -> Strike:
    """What one site sends to some others is lost, or what it is sent by them."""
    site, *others = run.dice.sample(run.sites, run.dice.randint(2, len(run.sites)))
    sends = run.dice.random() < 0.5
    return _cut(run, [(site, each) if sends else (each, site) for each in others], both_ways=False)


def split(run: Run, alone: bool) -> Strike:
    left = run.dice.sample(run.sites, run.dice.randint(1, 2))
    return _cut(run, [(a, b) for a in left for b in run.sites if b not in left], both_ways=True)


def slow_link(run: Run, alone: bool) -> Strike:
    site = run.dice.choice(run.sites)
    link = run.dice.choice([1, 3, 10]), run.dice.choice([0.02, 0.3]), run.dice.choice([0, 0.02])

    def mend() -> None:
        run.note(f"speed {site.name} up")
        run.network.link(site.host, *USUAL_LINK)

    run.note(f"slow {site.name} down: Mbit/s, round trip and loss are {link}")
    run.network.link(site.host, *link)
    return Strike([mend])


def reset_connections(run: Run, alone: bool) -> Strike:
    site, everything = run.dice.choice(run.sites), run.dice.random() < 0.7
    run.note(f"reset {'all connections' if everything else 'a busy connection'} of {site.name}")
    run.network.reset(site.host, everything)
    return Strike([])


class Kind(NamedTuple):
    strike: Fault
    # Relative frequencies: as the first of a burst, which is timed, and on top of other faults.
    first: int
    later: int


KINDS = {
    "kill an island": Kind(partial(kill_island, LATEST), 6, 3),
    "kill, restart from an old checkpoint": Kind(partial(kill_island, OLD), 4, 4),
    "kill, restart from a damaged checkpoint": Kind(partial(kill_island, DAMAGED), 5, 5),
    "kill, join without a checkpoint": Kind(partial(kill_island, NOTHING), 4, 3),
    "kill one rank": Kind(kill_rank, 6, 1),
    "kill several islands": Kind(kill_several, 5, 0),
    "kill the coordinator": Kind(kill_coordinator, 9, 4),
    "kill a relay": Kind(kill_relay, 9, 3),
    "kill all that accept connections but the hub": Kind(kill_open_sites, 7, 0),
    "kill the donors of two joiners": Kind(kill_donors, 8, 0),
    "total outage": Kind(outage, 6, 1),
    "total outage, the worst checkpoints first": Kind(outage_worst_first, 9, 0),
    "SIGTERM": Kind(terminate, 4, 5),
    "freeze a site": Kind(partial(freeze, True), 4, 11),
    "freeze one rank": Kind(partial(freeze, False), 3, 7),
    "one-way cut": Kind(cut_one_way, 7, 18),
    "split": Kind(split, 4, 10),
    "slow link": Kind(slow_link, 3, 16),
    "reset connections": Kind(reset_connections, 3, 20),
}
