"""Keys for what is computed from a dataset: equal in every process, and changed by any edit.

`digest` walks the dataset's values and code. `bytecode`, `reach` and `memos` tell it which of them
can change a sample, and `libraries` looks into other packages' objects. `keys` then adds the size
and time of the `files` that the walk's `findings` name.
"""
