"""Points in time at which an algorithm acts."""

from composer.core import State, Time, TimeUnit


def moment(value: int | str | Time, argument: str) -> Time:
    """Parse the time that was given as ``argument``. A plain number counts batches."""
    try:
        time = Time.from_input(value, TimeUnit.BATCH)
    except (ValueError, TypeError, AssertionError):
        time = None
    if time is None or isinstance(value, bool) or time.value < 0 or time.unit is TimeUnit.SECOND:
        raise ValueError(f"{argument} takes a time such as '200ba', '2ep' or '0.25dur', not {value!r}.")
    if time.unit is TimeUnit.DURATION and time.value > 1:
        raise ValueError(f"{argument} cannot be {value}: 1dur is the end.")
    return time


def has_come(time: Time, state: State) -> bool:
    """Whether the state's clock has reached ``time``."""
    if time.unit is not TimeUnit.DURATION:
        return bool(state.timestamp >= time)
    end = state.max_duration
    length = state.dataloader_len
    if end.unit is TimeUnit.EPOCH and length:  # Composer would count whole epochs only.
        done = int(state.timestamp.epoch) * int(length) + int(state.timestamp.batch_in_epoch)
        return bool(done / (int(end) * int(length)) >= time.value)
    return bool(int(state.timestamp.get(end.unit)) / int(end) >= time.value)
