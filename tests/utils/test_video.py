import sys
from subprocess import run

import pytest
from PIL import Image

from support.clips import nearest_primary, write_clip
from support.data import BLUE, RED
from tellback import InputError, RunError
from tellback.utils.media.clips import Sampling
from tellback.utils.media.frames import sample_frames
from tellback.utils.media.images import check_images


def levels(path, *sampling):
    return [frame.getpixel((8, 8))[0] for frame in sample_frames(path, Sampling(*sampling))]


def ramp(path, count=100, **options):
    """Ten frames a second, each two levels lighter than the last."""
    return write_clip(path, [((20 + 2 * i,) * 3, 100) for i in range(count)], **options)


def test_a_process_that_forks_after_decoding_does_not_hang(tmp_path):
    path = ramp(tmp_path / "a.mp4")
    code = f"""
import concurrent.futures, os, signal, threading, time
from tellback.utils.media.frames import Sampling, sample_frames
with concurrent.futures.ThreadPoolExecutor() as pool:
    pool.submit(sample_frames({str(path)!r}, Sampling(8))[0].getpixel, (0, 0)).result()
    time.sleep(0.3)  # until any threads of the scaler wait for work
    child = os.fork() or os._exit(0)
    (timer := threading.Timer(20, os.kill, (child, signal.SIGKILL))).start()
    print(os.waitpid(child, 0)[1])
    timer.cancel()
"""
    assert run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "0\n"


@pytest.mark.parametrize("count", [3, 1])
def test_a_short_clip_gives_each_frame_once(tmp_path, count):
    assert len(levels(ramp(tmp_path / "short.mp4", count), 8)) == count


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.webm", "libvpx"),
        ("a.mkv", "mpeg4"),
        ("a.ts", "libx264"),
        ("a.avi", "mpeg4"),
    ],
)
def test_frames_span_the_clip_in_any_container(tmp_path, name, codec):
    path = ramp(tmp_path / name, codec=codec)
    assert levels(path, 4) == pytest.approx([44, 94, 144, 194], abs=5)


def test_a_webm_that_states_no_length(tmp_path):
    path = ramp(tmp_path / "live.webm", codec="libvpx", live="1")
    assert levels(path, 4) == pytest.approx([44, 94, 144, 194], abs=5)


def test_a_rate_has_a_cap(tmp_path):
    path = ramp(tmp_path / "a.mp4")
    assert [len(levels(path, 32, fps)) for fps in (0.01, 0.5, 8)] == [1, 5, 32]


def test_sampling_is_by_time_not_by_index(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [(RED, 17)] * 59 + [(BLUE, 500)] * 6)
    colors = [frame.getpixel((8, 8)) for frame in sample_frames(path, Sampling(4))]
    assert list(map(nearest_primary, colors)) == ["red", "blue", "blue", "blue"]


def test_a_rotation_flag_gives_upright_frames(tmp_path):
    picture = Image.new("RGB", (64, 32), BLUE)
    picture.paste(RED, (0, 0, 32, 32))
    path = write_clip(tmp_path / "phone.mp4", [(picture, 100)], rotation=-90)
    (frame,) = sample_frames(path, Sampling(1))
    assert frame.size == (32, 64)
    assert nearest_primary(frame.getpixel((16, 8))) == "red"  # turned clockwise, left is up


def test_files_that_hold_no_whole_clip_are_named(tmp_path):
    whole = ramp(tmp_path / "whole.mkv").read_bytes()
    write_clip(tmp_path / "none.mp4", [])
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "notes.txt").write_text("password=hunter2\n" * 500)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mkv\n")
    for name in ("none.mp4", "cut.mkv", "notes.txt", "list.mp4", "absent.mp4"):
        with pytest.raises(InputError, match=f"{name}: "):
            check_images(sample_frames(tmp_path / name, Sampling(8)))


def test_a_fault_of_the_library_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise TypeError("open() got an unexpected keyword argument")

    (clip := tmp_path / "sound.mp4").touch()
    monkeypatch.setattr("av.open", refuse)
    with pytest.raises(RunError, match=r"PyAV .* failed"):
        sample_frames(clip, Sampling(2))
