"""The one kind of input that the command names before pyarrow is known to be there."""


class Paths(tuple[str, ...]):
    """Several inputs, as on the command line. Any other sequence is the items themselves."""
