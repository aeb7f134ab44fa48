"""The exception that every layer raises for invalid input."""


class DepthcalError(Exception):
    """Error caused by invalid input, configuration or files. The message states the cause and the corrective action."""
