"""Tiny clips, in which a stand-in model takes coloured blocks for people."""

import csv
import json
import signal
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from made_up_results import HAS, LACKS, UNSURE, result
from PIL import Image
from scipy import ndimage
from scoring_cases import PERSON

from ctx_tf.cli.main import main
from ctx_tf.data.images import read_image
from ctx_tf.errors import UserError
from ctx_tf.inference.outputs import PredictionWriter, find_sources, output_folder
from ctx_tf.inference.video.frames import Clip
from ctx_tf.inference.video.tracking import Tracking

COLOURS = {LACKS: (255, 0, 0), HAS: (0, 255, 0), UNSURE: (0, 0, 255)}
LETTERS = {"L": LACKS, "H": HAS, "?": UNSURE}


def scene(*people, ground=40, size=(64, 160)):
    """`people` lists (x, verdict)."""
    pixels = np.full((*size, 3), ground, np.uint8)
    pixels[-8:] += 30
    for x, verdict in people:
        pixels[10:50, x : x + 12] = COLOURS[verdict]
    return pixels


def detect(pixels):
    rows, verdicts = [], []
    for verdict, colour in COLOURS.items():
        blocks, _ = ndimage.label(np.abs(pixels - np.array(colour)).max(axis=2) < 70)
        for y, x in ndimage.find_objects(blocks):
            rows.append((PERSON, (x.start, y.start, x.stop, y.stop), 0.55))
            verdicts.append(verdict)
    return result(rows, image=pixels, helmet=verdicts)


def stream(images):
    """Reads ahead, as a model does."""
    held = []
    for image in images:
        held.append(read_image(image))
        yield from [detect(held.pop(0))] if len(held) > 2 else ()
    yield from map(detect, held)


def save(path, frames, rate=8, times=None, rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream("libx264", rate)
        codec = video.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt, codec.time_base = "yuv444p", Fraction(1, 1000)
        video.set_display_rotation(rotation)
        for n, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(1000 * (times[n] if times else n / rate))
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def tracked(frames, fps=4):
    tracking = Tracking(stream, frames, fps)
    return list(tracking), tracking.people


def write(source, folder, stream=stream):
    with PredictionWriter(output_folder(folder), find_sources(source)) as writer:
        writer.write(stream)
    return writer


def table(folder):
    with (folder / "people.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def shown_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


@pytest.mark.parametrize(
    ("seen", "verdict", "during"),
    [
        ("HHHLHHH", "has", []),
        ("LHHHLLHHHLHLH", "has", []),
        ("L????L????L????", "unsure", []),
        ("LL", "unsure", []),
        ("HH", "has", []),
        ("LLL", "lacks", [[0, 0.5]]),
        ("H" * 40 + "LL?LL", "lacks", [[10, 11]]),
        ("LLLHLLHHHHLLL?", "lacks", [[0, 1.25], [2.5, 3]]),
    ],
)
def test_a_verdict_comes_from_all_of_a_tracks_frames(seen, verdict, during):
    frames, [person] = tracked(scene((20, LETTERS[letter])) for letter in seen)
    helmet = person["verdicts"]["helmet"]
    assert (helmet["verdict"], helmet["lacked_during"]) == (verdict, during)
    assert person["lacks"] == ["helmet"] * bool(during)
    assert (person["first_time"], person["last_time"]) == (0, (len(seen) - 1) / 4)
    assert sum(len(frame.alarms) for frame in frames) == len(during)
    assert any(frame.people[0]["lacks"] for frame in frames) == bool(during)
    assert not during or helmet["p_lacks"] == 0.95


@pytest.mark.parametrize(("bad", "lacks"), [(10, []), (20, ["helmet"])])
def test_at_a_high_rate_an_alarm_takes_time_and_not_just_frames(bad, lacks):
    _, [person] = tracked((scene((20, v)) for v in [HAS] * 20 + [LACKS] * bad + [HAS]), fps=30)
    assert person["lacks"] == lacks


def test_walkers_keep_their_tracks_past_a_gap_and_a_stray_box_gets_none():
    def people(n):
        hidden, stray = n in (4, 5), [(140, LACKS)] * (n == 3)
        return [*[(8 * n, HAS)] * (not hidden), *[(120, LACKS)] * (n >= 2), *stray]

    buffer = scene()
    frames, rows = tracked(np.add(scene(*people(n)), 0, out=buffer) for n in range(10))
    assert [(r["first_time"], r["frames"], r["lacks"]) for r in rows] == [
        (0, 8, []),
        (0.5, 8, ["helmet"]),
    ]
    for n, frame in enumerate(frames):
        expected = {x: {120: 2, 140: -1}.get(x, 1) for x, _ in people(n)}
        assert dict(zip(frame.boxes[:, 0], frame.track_ids, strict=True)) == expected


@pytest.mark.parametrize(("between", "after", "tracks"), [(40, 150, 2), (220, 40, 1)])
def test_a_cut_starts_new_tracks_and_a_flash_does_not(tmp_path, between, after, tracks):
    grounds = [40] * 7 + [between] + [after] * 8
    _, people = tracked(save(tmp_path / "a.mp4", [scene((20, HAS), ground=g) for g in grounds]))
    assert [person["first_time"] for person in people] == [0, 1][:tracks]


def test_a_fade_through_black_starts_new_tracks():
    levels = [1] * 6 + [0.8, 0.6, 0.4, 0.2, 0.05, 0.2, 0.4, 0.6, 0.8] + [1] * 6
    frames = [(scene((20, HAS), ground=80) * level).astype(np.uint8) for level in levels]
    assert len(tracked(frames, fps=30)[1]) == 2


@pytest.mark.parametrize(
    ("scores", "frames"), [([0.9] + [0.3] * 5, []), ([0.9, 0.9] + [0.3] * 12 + [0.9], [3])]
)
def test_faint_boxes_keep_a_track_alive_but_make_none(scores, frames):
    found = [result([(PERSON, (0, 0, 9, 30), score)], helmet=[HAS]) for score in scores]
    tracking = Tracking(
        lambda images: (found[n] for n, _ in enumerate(images)), [scene()] * len(scores)
    )
    assert [len(frame) for frame in tracking] == [score > 0.5 for score in scores]
    assert [person["frames"] for person in tracking.people] == frames


def test_a_phones_clip_is_upright_and_keeps_its_times(tmp_path):
    upright = scene((20, HAS), size=(63, 101))
    times = [0, 0.05, 0.1, 0.3, 0.35, 1.5, 1.55, 1.8]
    clip = save(tmp_path / "a: b.mov", [np.rot90(upright).copy()] * 8, 30, times, rotation=-90)
    samples = list(Clip(clip, 4))
    assert [(s.frame, s.time) for s in samples] == [(0, 0), (3, 0.3), (5, 1.5), (7, 1.8)]
    assert np.abs(samples[0].pixels.astype(int) - upright).mean() < 3
    assert not write(clip, tmp_path / "out").failures
    assert shown_times(tmp_path / "out/a: b.mov.drawn.mp4") == pytest.approx([0, 0.3, 1.5, 1.8])


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.h264", "a.gif"])
def test_other_containers(tmp_path, name):
    frames = [scene((20 + n, LACKS)) for n in range(25)]
    if name == "a.gif":
        first, *rest = map(Image.fromarray, frames)
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=40)
    else:
        save(tmp_path / name, frames, 25)
    assert not write(tmp_path / name, tmp_path / "out").failures
    [row] = table(tmp_path / "out")
    assert (row["frames"], row["helmet_lacked_during"]) == ("4", "0.00 to 0.76 s")


def test_a_folder_of_clips_and_photos(tmp_path):
    save(tmp_path / "a.mp4", [scene((20, HAS), (90, v)) for v in [HAS] * 8 + [LACKS] * 8])
    Image.fromarray(scene((20, LACKS))).save(tmp_path / "still.gif")
    (tmp_path / "text.mp4").write_text("no video")
    out = tmp_path / "out"
    for _ in range(2):  # The second run meets the first one's drawings.
        [failure] = write(tmp_path, out).failures
    assert "text.mp4 is not a video" in failure
    columns = "file_name", "track_id", "last_time", "helmet_verdict", "helmet_lacked_during"
    assert [[row[c] for c in columns] for row in table(out)] == [
        ["still.gif", "", "", "lacks", ""],
        ["a.mp4", "1", "1.75", "has", ""],
        ["a.mp4", "2", "1.75", "lacks", "1.00 to 1.75 s"],
    ]
    rows = json.loads((out / "detections.json").read_text())
    own = [(r["image_id"], r["frame"], r["time"]) for r in rows if r.get("track_id") == 2]
    assert own == [(n + 2, 2 * n, n / 4) for n in range(8)]
    assert [path.name for path in out.glob("*.alarm.jpg")] == ["a.mp4.track2.1.50s.alarm.jpg"]
    content = (out / "a.mp4.drawn.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(str(out / "a.mp4.drawn.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, container.duration) == ("h264", "yuv420p", 2_000_000)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_damaged_tail_keeps_what_came_before(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 30, (64, 64, 160, 1), np.uint8)
    frames = [np.maximum(scene((20, LACKS), ground=0), grain) for grain in noise]
    clip = save(tmp_path / name, frames, **({"movflags": "+faststart"} if "mp4" in name else {}))
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    [failure] = write(clip, tmp_path / "out").failures
    assert "of 8.0 seconds" in failure
    [row] = table(tmp_path / "out")
    assert row["helmet_verdict"] == "lacks"
    assert 8 < int(row["frames"]) == len(shown_times(tmp_path / f"out/{name}.drawn.mp4")) < 24


def test_a_stop_keeps_the_tracks_and_a_video_that_plays(tmp_path):
    def stopped(images):
        for n, found in enumerate(stream(images)):
            if n == 5:
                signal.raise_signal(signal.SIGTERM)
            yield found

    with pytest.raises(KeyboardInterrupt):
        write(save(tmp_path / "a.mp4", [scene((20, LACKS))] * 40), tmp_path / "out", stopped)
    assert [row["frames"] for row in table(tmp_path / "out")] == ["5"]
    assert len(shown_times(tmp_path / "out/a.mp4.drawn.mp4")) == 5


def test_an_unreadable_frame_is_raised_after_those_before_it():
    frames = []
    with pytest.raises(UserError, match="uint8"):
        frames.extend(Tracking(stream, [scene()] * 4 + [np.zeros(3)]))
    assert len(frames) == 4
    assert tracked([]) == ([], [])


def test_without_the_extra_one_line_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert main(["predict", f"--images={tmp_path}"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "[video]" in line


def test_tracking_works_where_opencv_does_not_load(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open')")
    code = f"""
import sys, numpy as np
sys.path.insert(0, {str(tmp_path)!r})
from ctx_tf.inference.video.tracker import Tracker
tracker = Tracker(4, 0.5)
ids = [tracker.update(np.array([[0., 0, 9, 9]]), np.ones(1))[0].tracker_id for _ in range(2)]
print(ids, "cv2" in sys.modules, "tensorflow" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[-1, 0] False False\n", done.stderr
