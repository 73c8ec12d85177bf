"""torchtitan's loader, a Grain pipeline. Its validator builds one too, without gradients."""

import sys
from types import ModuleType
from typing import Any

import torch

from zeroband_ext._session import data_plan
from zeroband_ext._torch.patching import Function, wrap

PACKAGE = "torchtitan.components.data"


def patch(module: ModuleType) -> None:
    dataset, sources = sys.modules[f"{PACKAGE}.dataset"], sys.modules[f"{PACKAGE}.sources"]
    wrap(module.GrainDataLoader, "__init__", _build)
    wrap(module.GrainDataLoader, "load_state_dict", _load)
    wrap(module.GrainDataLoader, "__iter__", _iterate)
    wrap(dataset.SingleDatasetConfig, "_build_map_dataset", _build_indexed)
    wrap(dataset.DatasetConcatConfig, "build", _build_concatenated)
    wrap(sources.HuggingFaceStreamingSource, "build_iter_dataset", _build_stream)


def _plan() -> data_plan.DataPlan:
    return data_plan.current() if torch.is_grad_enabled() else data_plan.DataPlan()


def _build(original: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
    loader._zeroband_built = _plan(), original, args, kwargs
    loader._zeroband_loaded = {}
    original(loader, *args, **kwargs)


def _load(original: Function, loader: Any, state_dict: dict[str, Any]) -> None:
    original(loader, state_dict)
    loader._zeroband_loaded = state_dict


def _iterate(original: Function, loader: Any) -> Any:
    """The pipeline is built before the checkpoint that holds the island's index is loaded."""
    built, loader._zeroband_built = getattr(loader, "_zeroband_built", None), None
    if built is not None and built[0] != _plan():
        _, build, args, kwargs = built
        loader.close()
        build(loader, *args, **kwargs)
        loader.load_state_dict(loader._zeroband_loaded)
    return original(loader)


def _start_elsewhere(dataset: Any, dataset_iteration_policy: Any, **_: Any) -> Any:
    """Another seed would not do: recipes may turn shuffling off."""
    if not dataset_iteration_policy.repeat:
        return dataset
    (epoch,) = dataset.parents
    offset = _plan().offset(len(epoch))
    return dataset[offset:] if offset else dataset


def _build_indexed(original: Function, config: Any, dataset: Any, **kwargs: Any) -> Any:
    if (plan := _plan()).part:
        rows = plan.rows(len(dataset))
        dataset = dataset[rows.start :: rows.step]
    return _start_elsewhere(original(config, dataset, **kwargs), **kwargs)


def _build_concatenated(original: Function, config: Any, **kwargs: Any) -> Any:
    return _start_elsewhere(original(config, **kwargs), **kwargs)


def _build_stream(original: Function, *args: Any, **kwargs: Any) -> Any:
    from zeroband_ext.dropin.data import streams  # It imports `datasets`.

    built, plan = original(*args, **kwargs), _plan()
    if plan.islands > 1 or plan.part:
        streams.vary(built._dataset, plan)
    return built


def patch_before_grain(module: ModuleType) -> None:
    """Up to 0.3 the loader is a DataLoader. Only its indexed data sets need more than that gets."""
    wrap(module.HuggingFaceTextDataset, "_get_data_iter", _read_rest_of_epoch)


def _read_rest_of_epoch(original: Function, dataset: Any) -> Any:
    plan, data = _plan(), dataset._data
    if not isinstance(data, sys.modules["datasets"].Dataset) or not (plan.number or plan.part):
        return original(dataset)
    rows = plan.rows(len(data))
    offset = plan.offset(len(rows))
    return iter(data.select([*rows[offset:], *rows[:offset]][dataset._sample_idx :]))
