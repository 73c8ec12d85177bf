"""Keeps the checkpoints of islands apart where they save to one path, and warns of the rest.

`claims` describes the folder, `saving` and `loading` patch Distributed Checkpoint, `sharing` warns,
and `files` watches torch.save.
"""

import importlib

from zeroband_ext._torch import compat


def install_for_any_job() -> None:
    """An export or an evaluation has no island. Folders that no island has saved to are left be."""
    importlib.import_module(compat.DCP)  # First, because its first import calls this function.
    from zeroband_ext.dropin.folders import loading, saving

    reader, writer = (f"{compat.DCP}:FileSystem{name}" for name in ("Reader", "Writer"))
    compat.install(
        "folder_loads",
        {
            "read_metadata": loading.read_metadata,
            "prepare_local_plan": loading.prepare_local_plan,
            "prepare_global_plan": loading.prepare_global_plan,
            "read_data": loading.read_data,
        },
        {f"{reader}.set_up_storage_reader": None},
    )
    compat.install(
        "safetensors_loads",
        {"read_metadata": loading.read_safetensors_metadata, "read_data": loading.read_data},
        {f"{compat.DCP}:HuggingFaceStorageReader.set_up_storage_reader": None},
    )
    compat.install(
        "folder_saves", {"_save_state_dict": saving.save}, {f"{writer}.prepare_local_plan": None}
    )
    compat.install(
        "process_saves",
        {"execute_save": saving.save_in_a_process},
        {f"{writer}.__reduce_ex__": None},  # A writer is pickled on its way to the process.
    )


def install() -> None:
    install_for_any_job()
    from zeroband_ext.dropin.folders import files

    files.install()
