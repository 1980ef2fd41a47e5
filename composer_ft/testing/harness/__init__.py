"""What ``KillTest`` and the drill share.

A ``Runner`` launches a function once for each ``KillPoint``, as a ``Job`` of forked ranks. In each rank a ``Recorder``
writes the journal and sends the signal. The caller gets a ``Launch``, with the journals and the exit codes to check.
"""
