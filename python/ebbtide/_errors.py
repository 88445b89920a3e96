import torch


class BudgetError(torch.OutOfMemoryError):
    """The step cannot be run inside the budget. The model stays usable.

    Attributes:
        minimum_bytes: No smaller budget can work. The rest of the step may turn out to need more.
    """

    __module__ = "ebbtide"

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class TraceError(RuntimeError):
    """The step cannot be traced from shapes alone. The message names the op and the way out."""

    __module__ = "ebbtide"
