"""Make Composer's loggers and its progress bar show a run as one, however often it is restarted.

``logs.Logs`` is the callback that drives them. To support another logger, subclass ``backend.LoggerBackend`` in a
module of its own, and list it in ``logs._BACKENDS``. Every logger, known or not, gets a ``guard.Guard``.
"""
