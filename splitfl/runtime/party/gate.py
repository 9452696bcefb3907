"""What a party asks before it sends anything. `splitfl.launch` has the gates that can refuse."""


class Gate:
    """This one lets everything pass. Another refuses by raising an error."""

    def begin(self, step: int) -> None:
        """A quorum begins, with the weights of `step`."""

    def before_step(self, step: int, planned: int) -> None:
        """`planned` is the run's last step."""

    def before_evaluation(self, step: int) -> None:
        """Of the weights after `step`."""

    def wants_checkpoint(self, step: int) -> bool:
        """Whether it needs one of `step`, to judge the next."""
        return False

    def end(self, step: int) -> None:
        """The checkpoint of `step` has been committed, and is the run's last."""
