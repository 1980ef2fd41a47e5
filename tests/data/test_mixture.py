from collections import Counter

import pytest
from torch.utils.data import DataLoader

from composer_ft import SetupChangedError
from composer_ft.data import Mixture, ResumableLoader
from tests import parts
from tests.parts import Log, crash
from tests.ranks import on_ranks


def mix(weights=(70, 30), first=0, **options):
    sources = {"large": parts.Numbered(50, first), "small": parts.Numbered(8, 100)}
    return Mixture(sources, dict(zip(sources, weights, strict=True)), **options)


def stream(mixture, epochs=3, seed=0):
    loader = ResumableLoader(mixture, 4, seed=seed)
    return [number for _ in range(epochs) for batch in loader for number in parts.ids_in(batch)]


def passes(samples, length):
    return [samples[start : start + length] for start in range(0, len(samples) - length + 1, length)]


def test_any_ten_samples_of_a_70_30_mix_hold_three_of_the_small_source():
    samples = stream(mix())
    assert {sum(number >= 100 for number in samples[start : start + 10]) for start in range(len(samples) - 10)} == {3}
    assert samples == stream(mix((0.7, 0.3))) != stream(mix(), seed=1)
    assert parts.ids_in(next(iter(ResumableLoader(list(mix()), 58)))) == samples[:58]


def test_each_source_is_gone_through_whole_and_shuffled_anew_when_it_wraps():
    mixture = mix()
    small = passes([number for number in stream(mixture) if number >= 100], 8)
    assert all(sorted(one_pass) == list(range(100, 108)) for one_pass in small)
    assert len({tuple(one_pass) for one_pass in small}) == len(small) == 6
    assert mixture.report() == {"large": (122, 122 / 50), "small": (52, 6.5)}


def test_weights_move_over_the_length_and_then_stay():
    samples = stream(mix((1, 0), final_weights={"large": 0, "small": 1}, length=200), epochs=2)
    assert [sum(number >= 100 for number in part) for part in passes(samples, 100)] == [25, 75, 100, 100]


def stages(folder, log, **options):
    trainer = parts.trainer(folder, log, **{"keep_fit_ends": False, **options.pop("trainer", {})})
    trainer.fit(train_dataloader=ResumableLoader(mix(), 4), duration="3ba")
    trainer.fit(train_dataloader=parts.loader(4, 500), duration="1ba")
    last = mix(**{"weights": (1, 1), **options})
    trainer.fit(train_dataloader=ResumableLoader(last, 4), duration="11ba")
    return last.report()


@pytest.mark.parametrize("after", [3, 5, 9])
def test_a_source_continues_in_a_later_stage_where_it_stopped_also_after_a_restart(folder, after, notices):
    reference = Log()
    lost = crash(stages, folder, after=after)
    resumed = Log()
    report = {"large": (30, 0.6), "small": (26, 3.25)}
    assert stages(None, reference) == stages(folder, resumed) == stages(folder, Log()) == report
    assert lost.batches[: resumed.steps[0]] + resumed.batches == reference.batches
    assert max(Counter(number for number in reference.samples if number < 100).values()) == 1
    assert "Samples from each source so far: large 30 (0.60 passes), small 26 (3.25 passes)." in notices()


def test_a_stage_can_start_its_sources_over():
    log = Log()
    assert stages(None, log, weights=(70, 30), continue_sources=False)["large"].samples == 31
    assert log.batches[4:7] == log.batches[:3]


@pytest.mark.parametrize(("change", "label"), [({"weights": (1, 2)}, "weights"), ({"first": 1}, "large fingerprint")])
def test_another_mixture_is_refused(folder, change, label):
    crash(stages, folder, after=9)
    with pytest.raises(SetupChangedError, match=label):
        stages(folder, Log(), **change)


@pytest.mark.filterwarnings("ignore:.*allowed changes")
def test_allowed_weights_take_effect_and_repeat_no_sample(folder):
    lost = crash(stages, folder, after=9)
    resumed = Log()
    stages(folder, resumed, weights=(1, 0), trainer={"allow_changes": ["data"]})
    large = [number for number in lost.samples[:32] if number < 100] + resumed.samples
    assert len(set(large)) == len(large) == 16 + 28
    assert max(large) < 100


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ({}, {"weights": {}}, "one or more"),
        ({"a": []}, {"weights": {"a": 1}}, "'a' is empty"),
        ({"a": iter([1])}, {"weights": {"a": 1}}, "map-style"),
        ({"a": [1]}, {"weights": {"b": 1}}, "one entry for each source"),
        ({"a": [1]}, {"weights": {"a": -1}}, "0 or more"),
        ({"a": [1]}, {"weights": {"a": float("nan")}}, "0 or more"),
        ({"a": [1]}, {"weights": {"a": 0}}, "all 0"),
        ({"a": [1]}, {"weights": {"a": 1}, "final_weights": {"a": 1}}, "needs length"),
    ],
)
def test_bad_arguments_are_named(sources, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Mixture(sources, **options)


def test_a_dropped_last_batch_loses_no_sample_of_the_stream_in_any_loop():
    log = Log()
    loader = ResumableLoader(mix(length=10), 4, drop_last=True)
    parts.trainer(None, log).fit(train_dataloader=ResumableLoader(mix(length=10), 4, drop_last=True), duration="3ep")
    own = [number for _ in range(3) for batch in loader for number in parts.ids_in(batch)]
    assert log.samples == own == stream(mix())[:24]


def test_another_loader_is_refused():
    with pytest.raises(ValueError, match="needs a ResumableLoader"):
        parts.trainer(None).fit(train_dataloader=DataLoader(mix(), 4), duration="1ep")


@pytest.mark.filterwarnings("ignore:.*(allowed changes|differ bitwise)")
def test_a_mixture_saved_on_two_ranks_continues_with_the_same_samples_on_one(folder):
    def script(log, **options):
        loader = ResumableLoader(mix(length=10), 4)
        parts.trainer(folder, log, **options).fit(train_dataloader=loader, duration="3ep")
        return log.samples

    on_ranks(2, lambda: crash(script, after=5).steps)
    assert script(Log()) == stream(mix())[14:30]
