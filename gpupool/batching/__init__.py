"""How calls become batches. The caller, the coordinator and a worker all use these rules.

- An input's *rows* are the entries along its first axis. A batch has the rows of all its calls.
- A call's *length* is its size in a dimension that may be padded. With several such dimensions, it is their product.
- A *cell* is one position of one row, padding included. A batch's cost is reckoned in cells.
- A *bucket* is one of the few sizes that a device's rows and lengths are rounded up to.
- A *layout* says which axes of a model's inputs and outputs are rows, and which may be padded.
- A *label* is an output of integers, flags or text, or of floats that have been rounded. It can stay the same by luck
  when its inputs change, so comparing runs says little about it.
"""
