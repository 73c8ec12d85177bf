"""Takes the shared model out of a live run or a checkpoint, into a safetensors file.

On a rank, `pieces` lists what it holds and `server` sends that over `wire`. In the command, `live`
is the other end. `checkpoint` takes the place of a run, with `saved_files`, `outer_state`,
`partitions` and `matching`. Both write through `model_file`.
"""
