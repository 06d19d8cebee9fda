"""How a candidate's failure travels from where it is noticed to its verdict."""

from warpwright.records import Status


class CandidateFailure(Exception):
    def __init__(self, status: Status, message: str, output: str = "") -> None:
        super().__init__(message)
        self.status: Status = status
        self.message = message
        self.output = output
        self.workspace: object = None  # whose it is, where two candidates run by turns

    def release(self) -> None:
        """Once it is handled. A build's future and its traceback hold each other, and so the scratch folder."""
        self.workspace = self.__traceback__ = self.__context__ = None
