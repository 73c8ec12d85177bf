"""The optional Python surface."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.log import rank_log
from zeroband_ext._session import process_state
from zeroband_ext._torch import private
from zeroband_ext._torch.global_group import group_of
from zeroband_ext._training import record, reports
from zeroband_ext._training.diloco import DiLoCoTrainer
from zeroband_ext._training.policy import plan_in_force
from zeroband_ext._training.selection import Request, select
from zeroband_ext._training.structure import BARE_MARK, survey

LONE_NAME = "island0"


@dataclass(frozen=True)
class Status:
    island: str
    island_index: int
    islands: list[str]
    round: int
    global_step: int
    bytes_sent: int
    finished: bool = False
    plan: dict[str, Any] = field(default_factory=dict)


def _current_process(caller: str) -> process_state.ProcessState | None:
    """None for a lone island, and under any other backend."""
    if process_state.current is None and not dist.is_initialized():
        raise RuntimeError(f'{caller} needs dist.init_process_group(backend="zeroband") first')
    return process_state.current


def status() -> Status:
    """This island's place in the run. It asks nobody; `bytes_sent` is this rank's."""
    process = _current_process("status()")
    if process is None:
        return Status(LONE_NAME, 0, [LONE_NAME], 0, 0, 0)
    session, trainer = process.session, process.trainer
    status, view = session.status(), session.view()
    joined = trainer is not None and trainer.joined
    return Status(
        island=session.name,
        island_index=session.index,
        islands=sorted(island["name"] for island in view["islands"]),
        round=trainer.schedule.version.round if trainer and joined else view["state"]["round"],
        global_step=process.global_step,
        bytes_sent=status["bytes_sent"],
        finished=trainer is not None and trainer.ending.finished,
        plan=plan_in_force((trainer or session).settings, trainer.schedule if trainer else None),
    )


@private.disable_dynamo
def report(**numbers: float | Tensor) -> None:
    """Shows numbers, such as the loss, in `zeroband status`, the dashboard and Prometheus.

    It is local and cheap, and does not wait for a tensor's device. Outside a run it does nothing.

        zeroband_ext.report(loss=loss, lr=scheduler.get_last_lr()[0])
    """
    reports.check(numbers)
    if (process := process_state.live()) is not None and process.reports is not None:
        process.reports.from_script(numbers)


def global_group(codec: str | None = None) -> dist.ProcessGroup:
    """A process group over every rank of every live island. It waits for the run to start.

    All-reduces on it are exact, unless `codec` is "bf16", "int8" or "int4".
    """
    chosen = _settings.parse("codec", codec) or "fp32"
    if chosen == "int2":
        raise ValueError("int2 needs error feedback, which the global group lacks; use int4")
    process = _current_process("global_group()")
    if process is None:
        return private.default_group()
    if process.session.stopped:
        raise RuntimeError("`zeroband stop` has ended the run, so there is no global group")
    schedule = process.trainer.schedule if process.trainer else None
    drifted = schedule and schedule.own_pace and schedule.unshared_steps
    if drifted and not process.session.makes_calls:
        rank_log.warning(
            "global_group() is first called while the islands train at their own pace. Until the "
            "next round has brought them into step, a call may cover this island alone. Call "
            "global_group() once before training, or sync() before this call"
        )
    process.session.makes_calls = True
    return group_of(process, chosen)


def sync() -> None:
    """Holds a round now, so that all islands have the same weights. Every rank calls it.

    Before the first optimizer step it joins the run, which has the same effect.
    """
    process = _current_process("sync()")
    if process is None or process.session.stopped:  # A stop has left the weights equal.
        return
    joined_now = process.start is not None and process.start()
    if (trainer := process.trainer) is not None:
        if not joined_now:
            trainer.sync()
        trainer.structure.gather()


class DiLoCo:
    """DiLoCo for loops that the optimizer hook cannot see. Making one turns the hook off.

    Make it once the model has its weights, and call `step()` after each inner update. `params`
    is a module, its parameters, or its named parameters. The other arguments replace the
    settings of the same name.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
        *,
        sync_every: int | str | timedelta | None = None,
        total_steps: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        codec: str | None = None,
        overlap: int | None = None,
        fragments: int | None = None,
    ) -> None:
        if isinstance(params, nn.Module):
            params = params.parameters()
        given: list[Any] = [] if isinstance(params, Tensor) else list(params)
        self._names = {each[1]: each[0] for each in given if isinstance(each, tuple)}
        tensors = [each[1] if isinstance(each, tuple) else each for each in given]
        if not tensors or not all(isinstance(each, Tensor) for each in tensors):
            raise TypeError("DiLoCo takes a module, or an iterable of its parameters")
        trained = [each for each in tensors if each.requires_grad] or tensors
        self._parameters: list[Tensor] = list(dict.fromkeys(trained))
        process = _current_process("DiLoCo")
        settings = _settings.amend(
            process.session.settings if process else _settings.Settings(),
            sync_every=sync_every,
            total_steps=total_steps,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            codec=codec,
            overlap=overlap,
            fragments=fragments,
        )
        self._trainer: DiLoCoTrainer | None = None
        if process is None:
            return
        if settings.mode != "diloco":
            raise ValueError(f"DiLoCo needs ZEROBAND_MODE=diloco, and the mode is {settings.mode}")
        if process.trainer is not None:
            raise RuntimeError(
                "this island trains a model in the run already; make one DiLoCo, before the first "
                "optimizer step"
            )
        self._trainer = trainer = DiLoCoTrainer(process.session, settings, lambda: tensors)
        trainer.scope = set(tensors)

        def request() -> Request:
            structure = survey([*self._parameters, *tensors], given_names=self._names)
            names = {
                name for each in self._parameters for name in structure.local_parameters[each].names
            }
            return Request(structure, names, set(tensors), set(tensors))

        structure = select(process.session.ranks, request).request.structure
        trainer.prepare(
            structure, [structure.local_parameters[each] for each in self._parameters], {}
        )
        process.trainer, process.explicit, process.start = self._trainer, True, self._start

    def _start(self) -> bool:
        trainer = self._trainer
        if trainer is None or trainer.joined:
            return False
        trainer.join()
        return True

    @private.disable_dynamo
    def step(self) -> None:
        """Counts one inner step, and holds a round if one is due. The first call joins the run."""
        if self._trainer is not None:
            self._start()
            self._trainer.step()

    def state_dict(self) -> dict[str, Any]:
        """Tensors by parameter name, for `torch.save` or Distributed Checkpoint."""
        trainer = self._trainer
        if trainer is None:
            return {}
        keys = self._keys(trainer)
        return {keys[each]: trainer.entry(each) for each in trainer.local_parameters}

    def _keys(self, trainer: DiLoCoTrainer) -> dict[Tensor, str]:
        """A tensor outside the modules goes by its given name or its position, even as a master."""
        structure = trainer.structure
        keys = {p: each.name for p, each in structure.parameters.items()}
        keys |= {p: each.name for p, each in trainer.local_parameters.items()}
        outside = (
            p for p in (*self._parameters, *trainer.optimized()) if p not in structure.parameters
        )
        numbered = enumerate(dict.fromkeys(outside))
        return keys | {p: self._names.get(p, f"{BARE_MARK}{position}") for position, p in numbered}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank calls it, before the first `step()`."""
        trainer = self._trainer
        if trainer is None:
            return
        if trainer.joined:
            raise RuntimeError(
                "DiLoCo.load_state_dict must come before the first step; to roll a run back, "
                "restart it with a new ZEROBAND_RUN"
            )
        known = trainer.structure.local_parameters
        names = {key: p for p, key in self._keys(trainer).items() if p in (trainer.scope or ())}
        if unknown := sorted(state_dict.keys() - names.keys()):
            raise ValueError(f"the state has a parameter {unknown[0]}, and this model does not")
        saved = {names[name]: entry for name, entry in state_dict.items()}
        index = record.index_in(saved.values())
        local_parameters = [known[each] for each in dict.fromkeys([*self._parameters, *saved])]
        trainer.prepare(trainer.structure, local_parameters, saved, check_weights=False)
        if index is not None:
            trainer.session.claim_index(index)
