"""The exceptions and the warning that users meet."""


class RecbenchError(Exception):
    """A benchmark cannot run or be judged as written. The message names the cause."""


class UnsupportedError(RecbenchError):
    """What was asked for would crash, hang or give a wrong number on this device."""


class BaselineError(RecbenchError):
    """A baseline file cannot be read or written. The file is left as it was."""


class RecbenchWarning(UserWarning):
    """The benchmark runs, but probably measures something other than what was meant."""
