"""Streams: samples without an index, which are transformed, filtered and packed as they are read.

A global batch takes equal rows from each of a fixed number of lanes. A lane is a sequence of
chunks, and making a chunk is a pure task that any worker can do again:

    lane 0   | chunk 0     | chunk 1   | ...        batch  | 0 0 | 1 1 | 2 2 | 3 3 |
    lane 1   | chunk 0 | chunk 1       | ...        ranks  |     0     |     1     |

So the batches do not depend on ranks or workers, and a lane's position is a chunk and the number
of its rows that were taken.
"""
