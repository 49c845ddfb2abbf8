"""Target conditioning for methods that were published without a target input."""

from torch import Tensor, nn

TARGET_BONUS = "target bonus"
"""The entry in `aids` of a model that uses `TargetBonus`."""


class TargetBonus(nn.Module):
    """A learned bonus on the scores of the target's topics. It depends on a context summary and is initially zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bonus = nn.Linear(width, 1)
        nn.init.zeros_(self.bonus.weight)
        nn.init.zeros_(self.bonus.bias)

    def forward(self, summary: Tensor, is_target: Tensor) -> Tensor:
        """Return the bonus for `summary`, [..., width], as [..., topics]. It is zero where `is_target` is false."""
        return self.bonus(summary) * is_target
