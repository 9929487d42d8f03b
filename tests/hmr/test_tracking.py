"""Tracks, in films of coloured boxes."""

import numpy as np
import pytest

from tasks.hmr.predict.tracking import Track, Tracker, covered_shares, main_tracks

RED, BLUE, GREEN = (200, 40, 40), (40, 60, 190), (40, 170, 60)


def track(people, seconds=4, rate=5, max_gap=1.5):
    """`people` are pairs of a colour and a function from the time to x or None, the furthest first.

    A box's score is its person's place in that list, which the tracker does not use.
    """
    tracker, rng = Tracker(max_gap), np.random.default_rng(0)
    for frame in range(seconds * rate):
        pixels, shown = np.full((120, 400, 3), 128, np.uint8), {}
        for number, (colour, place) in enumerate(people):
            if (x := place(frame / rate)) is not None:
                box = np.array([round(x), 20, 30, 80])
                pixels[20:100, box[0] : box[0] + 30] = colour
                shown = {key: other for key, other in shown.items() if covered_shares(other, box[None]) < 0.5}
                shown[number] = box
        order = rng.permutation(list(shown))
        boxes = np.array([shown[number] + rng.normal(0, 1.5, 4) for number in order])
        tracker.update(frame, frame / rate, pixels, boxes, order)
    return tracker.lasting()


def owners(tracks):
    return sorted(sorted(set(track.scores)) for track in tracks)


@pytest.mark.parametrize("rate", [3, 5, 30])
def test_people_dressed_alike_are_kept_apart_by_their_motion(rate):
    tracks = track([(RED, lambda t: 50 + 60 * t), (RED, lambda t: 290 - 60 * t)], rate=rate)
    assert len(tracks) == 2
    for found in tracks:  # the one box of the moment of crossing may go to either
        assert found.scores[0] == found.scores[-1] and found.frames[-1] == 4 * rate - 1


@pytest.mark.parametrize("rate", [3, 5, 30])
def test_people_who_meet_and_turn_back_are_kept_apart_by_their_colours(rate):
    tracks = track([(RED, lambda t: 170 - 40 * abs(t - 2)), (BLUE, lambda t: 170 + 40 * abs(t - 2))], rate=rate)
    assert owners(tracks) == [[0], [1]]
    behind, in_front = sorted(tracks, key=lambda found: found.scores[0])
    assert any(2 * rate in hidden for hidden in behind.occlusions) and not in_front.occlusions


def test_a_row_of_people_keeps_its_tracks_when_the_camera_jerks():
    colours = [RED, BLUE, RED, GREEN, RED]
    row = [(colour, lambda t, x=20 + 45 * number: x + 90 * (t > 2)) for number, colour in enumerate(colours)]
    assert owners(track(row)) == [[0], [1], [2], [3], [4]]


def test_a_track_outlasts_a_short_absence_only():
    walker = [(RED, lambda t: None if 1.1 < t < 2.1 else 50 + 60 * t)]
    (found,) = track(walker)
    assert found.occlusions == [range(6, 11)]
    assert len(track(walker, max_gap=0.5)) == 2


def test_a_miss_of_the_detector_is_no_occlusion_and_a_flicker_is_no_person():
    (found,) = track([(RED, lambda t: None if t == 1 else 50), (BLUE, lambda t: 300 if 2 <= t < 2.3 else None)])
    assert len(found.frames) == 19 and not found.occlusions


def test_a_newcomer_does_not_inherit_a_track_and_a_sprinter_keeps_one():
    assert owners(track([(RED, lambda t: 50 if t < 2 else None), (GREEN, lambda t: 55 if t > 2 else None)])) == [
        [0],
        [1],
    ]
    assert len(track([(RED, lambda t: 350 * t)], seconds=1)[0].frames) == 5  # 7.5 m/s


def test_onlookers_and_a_crowd_are_left_out_unless_asked_for():
    def person(size, first=0, last=100):
        return Track(np.zeros(1), [first, last], [np.array([0, 0, size / 3, size])] * 2)

    star, partner, onlooker = person(300), person(200), person(100)
    passer, later = person(900, 10, 30), person(100, 90, 200)
    tracks = [onlooker, star, partner, passer, later]
    assert main_tracks(tracks, 6, 0.4) == [star, partner, passer, later]
    assert main_tracks(tracks, 1, 0) == [star, passer, later]
    assert main_tracks(tracks, 0, 0) == tracks
    assert len(main_tracks([person(100) for _ in range(30)], 6, 0.4)) == 6
